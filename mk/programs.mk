# C programs for tests and benchmarks. They see the library's internals, and link only the support they use.
#   test/c/test_X.c       cmocka tests          -> $(BUILD)/test/test_X
#   test/programs/X.c     driven from pytest    -> $(BUILD)/test/X
#   scripts/bench/X.c     benchmarks            -> $(BUILD)/bench/X

SUPPORT_LIB := $(BUILD)/obj/libsupport.a
C_TESTS := $(patsubst test/c/%.c,$(BUILD)/test/%,$(wildcard test/c/test_*.c))
TEST_PROGRAMS := $(patsubst test/programs/%.c,$(BUILD)/test/%,$(wildcard test/programs/*.c))
BENCH_PROGRAMS := $(patsubst scripts/bench/%.c,$(BUILD)/bench/%,$(wildcard scripts/bench/*.c))

# Whatever else the tests need built is added as a prerequisite of this.
.PHONY: test-programs
test-programs: all $(C_TESTS) $(TEST_PROGRAMS)

$(SUPPORT_LIB): $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard test/support/*.c))
	@mkdir -p $(@D)
	$(RM) $@
	$(AR) qcs $@ $^

define link_program
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) $(filter %.o %.a,$^) $(LIBS) -Wl,--as-needed -lcmocka $(EXTRA_LIBS) -o $@
endef

$(C_TESTS): $(BUILD)/test/%: $(BUILD)/obj/test/c/%.o $(SUPPORT_LIB) $(INTERNAL_LIB)
	$(link_program)
$(TEST_PROGRAMS): $(BUILD)/test/%: $(BUILD)/obj/test/programs/%.o $(SUPPORT_LIB) $(INTERNAL_LIB)
	$(link_program)
$(BENCH_PROGRAMS): $(BUILD)/bench/%: $(BUILD)/obj/scripts/bench/%.o $(SUPPORT_LIB) $(INTERNAL_LIB)
	$(link_program)
