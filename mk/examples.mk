# `make examples` builds the trainer, as a user would: on the public header and the static library.

.PHONY: examples
examples: $(BUILD)/examples/trainer
TEST_NEEDS_ranks += examples

$(BUILD)/examples/trainer: $(wildcard examples/trainer*.[ch]) $(BUILD)/lib/libs3ckpt.a
	@mkdir -p $(@D)
	$(CC) $(PUBLIC_CPPFLAGS) $(ALL_CFLAGS) $(LDFLAGS) $(filter-out %.h,$^) $(LIBS) -o $@

# The tests build examples/mpi.c with mpicc.
LINT_CPPFLAGS += $(patsubst -I%,-isystem %,$(shell pkg-config --silence-errors --cflags-only-I mpich))
