# The suite test/processors runs the codec's paths under qemu. Its program is built for this machine and for aarch64.

PROCESSOR_SOURCES := test/processors/cases.c test/support/exponent_cases.c lib/codec/crc32c.c \
                     $(wildcard lib/codec/exponents*.c) lib/base/random.c lib/base/clock.c
TEST_NEEDS_processors += $(patsubst %,$(BUILD)/processors/%/cases,$(sort aarch64 $(shell uname -m)))

# The linker drops the functions of lib/base that would need more of the library.
$(BUILD)/processors/%/cases: $(PROCESSOR_SOURCES) $(wildcard lib/codec/*.h)
	@mkdir -p $(@D)
	$*-linux-gnu-gcc $(PUBLIC_CPPFLAGS) -Ilib -I. -idirafter /usr/include -std=c11 -O2 $(WARNINGS) -static -pthread \
	    -ffunction-sections -Wl,--gc-sections $(PROCESSOR_SOURCES) -o $@
