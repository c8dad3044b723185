# The explorer runs the library through seeded histories; see docs/building.md.
# `make soak` explores from a new seed for SOAK_SECONDS, or for HISTORIES if that is given. SEED sets the first.

EXPLORER := $(BUILD)/test/explorer
EXPLORER_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard test/explorer/*.c))
SOAK_SECONDS ?= 600
SEED ?= $(shell date +%s)000

# The library's calls go to each function that the explorer defines with WRAP.
explorer_wraps = $(shell nm --defined-only $(EXPLORER_OBJECTS) | sed -n 's/.* T __wrap_/-Wl,--wrap=/p')

$(EXPLORER): EXTRA_LIBS += $(explorer_wraps)
$(EXPLORER): $(EXPLORER_OBJECTS) $(INTERNAL_LIB)
	$(link_program)

# A changed copy of one source file, which the linker takes in place of the library's own.
%.mutant: EXTRA_LIBS += $(explorer_wraps)
%.mutant: %.mutant.o $(EXPLORER_OBJECTS) $(INTERNAL_LIB)
	$(link_program)
%.mutant.o: %.mutant.c
	$(CC) $(INTERNAL_CPPFLAGS) $(ALL_CFLAGS) -w -c $< -o $@

TEST_NEEDS_explorer += $(EXPLORER)

.PHONY: soak
soak:
	+@$(PARALLEL_MAKE) $(EXPLORER)
	@$(EXPLORER) --from $(SEED) $(if $(HISTORIES),--histories $(HISTORIES),--seconds $(SOAK_SECONDS))
