# `make` builds the library and the command. `make demo`, `test`, `lint`, `bench` and `install` are in mk/.
# FLAVOUR=asan or FLAVOUR=tsan builds with sanitizers, in a folder of its own.

FLAVOUR ?=
BUILD ?= build$(if $(FLAVOUR),/$(FLAVOUR))
PACKAGES := libcurl libssl libcrypto libxml-2.0 libzstd libisal jansson

OBJCOPY ?= objcopy
CFLAGS ?= $(if $(FLAVOUR),-O1,-O2) -g
WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2 \
            $(if $(WERROR),-Werror)
SANITIZE_asan := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
SANITIZE_tsan := -fsanitize=thread
PUBLIC_CPPFLAGS := -D_GNU_SOURCE -Ilib/include $(CPPFLAGS)
INTERNAL_CPPFLAGS = $(PUBLIC_CPPFLAGS) -Ilib -I. \
                    $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES)))
ALL_CFLAGS := -std=c11 -pthread -fPIC -fvisibility=hidden $(WARNINGS) $(SANITIZE_$(FLAVOUR)) $(CFLAGS)
LIBS = $(shell pkg-config --libs $(PACKAGES)) -ldl -lm

LIB_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard lib/*.c lib/*/*.c s3/*.c s3/*/*.c))
TOOL_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard tools/*.c))
SONAME := libs3ckpt.so.0
# The library with its internal symbols visible, for tests and benchmarks.
INTERNAL_LIB := $(BUILD)/obj/libinternal.a

.PHONY: all clean
.DELETE_ON_ERROR:
.SECONDARY:
all: $(BUILD)/lib/libs3ckpt.so $(BUILD)/lib/libs3ckpt.a $(BUILD)/bin/s3ckpt

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(INTERNAL_CPPFLAGS) $(ALL_CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/obj/tools/%.o: tools/%.c
	@mkdir -p $(@D)
	$(CC) $(PUBLIC_CPPFLAGS) $(shell pkg-config --cflags jansson) $(ALL_CFLAGS) -MMD -MP -c $< -o $@

$(INTERNAL_LIB): $(LIB_OBJECTS)
	$(RM) $@
	$(AR) qcs $@ $^

$(BUILD)/lib/$(SONAME): $(LIB_OBJECTS) lib/exports.map
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(SONAME),-z,nodelete,--version-script,lib/exports.map \
	    $(LIB_OBJECTS) $(LIBS) -o $@

$(BUILD)/lib/libs3ckpt.so: $(BUILD)/lib/$(SONAME)
	ln -sf $(SONAME) $@

# One object with its internal symbols made local, so that they cannot clash with a trainer's.
$(BUILD)/lib/libs3ckpt.a: $(LIB_OBJECTS)
	@mkdir -p $(@D)
	$(LD) -r $^ -o $(BUILD)/obj/s3ckpt.o
	$(OBJCOPY) --localize-hidden $(BUILD)/obj/s3ckpt.o
	$(RM) $@
	$(AR) qcs $@ $(BUILD)/obj/s3ckpt.o

$(BUILD)/bin/s3ckpt: $(TOOL_OBJECTS) $(BUILD)/lib/libs3ckpt.a
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

clean:
	$(RM) -r build

include $(sort $(wildcard mk/*.mk))
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
