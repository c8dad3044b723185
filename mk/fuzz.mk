# `make fuzz` runs each test/fuzz/fuzz_NAME.c under libFuzzer, ASan and UBSan, and keeps what it learns in $(FUZZ).
# FUZZ_SECONDS=60 sets the time of each, and ONLY="index url" picks targets. `make test` has a short seeded run.

FUZZ := $(BUILD)/fuzz
FUZZ_CC ?= clang
FUZZ_SECONDS ?= 600
FUZZ_NAMES := $(patsubst test/fuzz/fuzz_%.c,%,$(wildcard test/fuzz/fuzz_*.c))
FUZZ_PROGRAMS := $(FUZZ_NAMES:%=$(FUZZ)/fuzz_%)
FUZZ_CFLAGS := -std=c11 -pthread -O1 -gline-tables-only $(SANITIZE_asan)

# What handles untrusted bytes is instrumented. The rest comes from the plain build.
FUZZED := $(wildcard lib/format/*.c lib/codec/*.c \
    $(patsubst %,lib/%.c,base/buffer commit/receipt files/names files/safetensors ranks/notes state/scalar state/view \
        store/s3_store series/indexes series/records $(addprefix restore/,checkpoint cover differences fetch lookup plan verify)) \
    $(patsubst %,s3/%.c,credentials/parse endpoint profile reply settings text xml))

.PHONY: fuzz fuzz-programs
fuzz:
	@scripts/setup test
	+@$(PARALLEL_MAKE) --keep-going $(addprefix fuzz-run-,$(or $(ONLY),$(FUZZ_NAMES)))

fuzz-run-%: $(FUZZ)/fuzz_%
	@test/fuzz/run $< $(FUZZ)/$* -max_total_time=$(FUZZ_SECONDS)

fuzz-programs: $(FUZZ_PROGRAMS)
TEST_NEEDS_fuzz += fuzz-programs

$(FUZZ)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(FUZZ_CC) $(INTERNAL_CPPFLAGS) $(FUZZ_CFLAGS) $(if $(filter test/%,$<),,-fsanitize=fuzzer-no-link) \
	    -MMD -MP -c $< -o $@

$(FUZZ)/libfuzzed.a: $(FUZZED:%.c=$(FUZZ)/obj/%.o)
	$(RM) $@
	$(AR) qcs $@ $^

$(FUZZ)/fuzz_restore: EXTRA_LIBS += -Wl,--wrap=crc32c,--wrap=crc32c_uncached,--wrap=crc32c_join \
                                   -Wl,--wrap=frame_pack,--wrap=frame_unpack
$(FUZZ_PROGRAMS): $(FUZZ)/%: $(FUZZ)/obj/test/fuzz/%.o $(FUZZ)/obj/test/fuzz/fuzz.o \
                             $(BUILD)/obj/test/support/testing.o $(FUZZ)/libfuzzed.a $(INTERNAL_LIB)
	$(FUZZ_CC) $(FUZZ_CFLAGS) -fsanitize=fuzzer $(LDFLAGS) $(filter %.o,$^) \
	    -Wl,--whole-archive $(FUZZ)/libfuzzed.a -Wl,--no-whole-archive $(INTERNAL_LIB) $(LIBS) -lcmocka $(EXTRA_LIBS) -o $@

-include $(shell find $(FUZZ)/obj -name '*.d' 2>/dev/null)
