# `make lint` checks every file that git does not ignore; FILES="lib/codec/*.c scripts/setup" checks a few.
# `make format` lays the same files out.
#
# Other mk files may add to these variables:
#   LINT_TARGETS += TARGET    a further check, such as mypy in another environment
#   LINT_CPPFLAGS += FLAG     what some C file needs in order to compile
# Python is typed strictly here under scripts/ and tools/, but for what MYPY_ELSEWHERE lists.

project_files = $(shell git ls-files --cached --others --exclude-standard 2>/dev/null || \
                        find . -type f -not -path './build/*' -printf '%P\n')
lint_files = $(wildcard $(or $(FILES),$(project_files)))
lint_c = $(filter %.c %.h %.cpp %.cu,$(lint_files))
lint_python = $(filter %.py %.pyi,$(lint_files))
lint_typed = $(filter-out $(MYPY_ELSEWHERE),$(filter scripts/% tools/%,$(lint_python)))
lint_shell = $(sort $(filter %.sh %.bash,$(lint_files)) \
                 $(shell grep -slE '^.!/(usr/)?bin/(env )?(ba)?sh' /dev/null $(filter-out %.md %.py %.c,$(lint_files))))
python_tool = $$(scripts/setup python)/bin/$1

.PHONY: lint format lint-all lint-layout lint-shell lint-python
lint:
	@scripts/setup lint
	+@$(PARALLEL_MAKE) --keep-going --output-sync=target lint-all lint_c_files='$(filter %.c,$(lint_c))' \
	    $(if $(FILES),,$(LINT_TARGETS))
	@echo "lint: clean"

lint-all: lint-layout lint-shell lint-python $(lint_c_files:%=$(BUILD)/lint/%.ok)

# Compiled in full, since some warnings come only from the optimiser.
$(BUILD)/lint/%.c.ok: %.c $(wildcard .clang-tidy test/.clang-tidy)
	@mkdir -p $(@D)
	$(CC) $(INTERNAL_CPPFLAGS) $(LINT_CPPFLAGS) $(ALL_CFLAGS) -g0 -Werror -MMD -MP -MT $@ -MF $@.d -S $< -o /dev/null
	clang-tidy --quiet $< -- $(INTERNAL_CPPFLAGS) $(LINT_CPPFLAGS) -std=c11 -fno-caret-diagnostics
	@touch $@

lint-layout:
	$(if $(lint_c),clang-format --dry-run --Werror $(lint_c))

lint-shell:
	$(if $(lint_shell),shellcheck --external-sources $(lint_shell))

lint-python:
	$(if $(lint_python),$(call python_tool,ruff) check --quiet $(lint_python))
	$(if $(lint_python),$(call python_tool,ruff) format --quiet --diff $(lint_python))
	$(if $(lint_typed),$(call python_tool,mypy) --config-file mypy.ini --no-error-summary $(lint_typed))

format:
	@scripts/setup lint
	@$(if $(lint_c),clang-format -i $(lint_c))
	@$(if $(lint_python),$(call python_tool,ruff) check --quiet --select I --fix $(lint_python))
	@$(if $(lint_python),$(call python_tool,ruff) format --quiet $(lint_python))

-include $(shell find $(BUILD)/lint -name '*.d' 2>/dev/null)
