# `make test`, and `make test-full` with the exhaustive cases. ONLY="store cli" picks suites by part of their name.
#
# Each test/c/test_X.c is a suite in each flavour, and each folder of test/ with a test_*.py is one. Other
# mk files may add to these variables:
#   PYTEST_SUITES += NAME     a suite run by PYTEST_COMMAND_NAME, a pytest command to which options are appended.
#                             A folder test/NAME is then left to it.
#   TEST_NEEDS_NAME += TARGET made, in the plain flavour, before suite NAME runs
#   CONDA_SUITES += NAME      a suite that is skipped where there is no micromamba, mamba or conda
#   SEPARATE_SUITES += NAME   a folder test/NAME that has a make target of its own
#   UNTHREADED_TESTS += test_X   a C test that gains nothing from TSan
# What C tests load or start, in any flavour, is a prerequisite of test-programs.

JOBS ?= $(shell nproc)
PARALLEL_MAKE = $(MAKE) -s --no-print-directory $(if $(findstring -j,$(MAKEFLAGS)),,-j$(JOBS))
HAS_CONDA = $(shell command -v micromamba || command -v mamba || command -v conda)
FLAVOURS ?= asan tsan
UNTHREADED_TESTS += test_codec test_many_boxes test_crc32c test_endurance test_allocation

pytest_folders = $(sort $(patsubst test/%/,%,$(dir $(wildcard test/*/test_*.py))))
skipped_suites = $(if $(HAS_CONDA),,$(CONDA_SUITES))
pytest_suites = $(filter-out $(skipped_suites),$(PYTEST_SUITES) $(filter-out $(PYTEST_SUITES) $(SEPARATE_SUITES),$(pytest_folders)))
pytest_command = $(or $(PYTEST_COMMAND_$1),$$tools/bin/python -m pytest test/$1)
c_suites = $(foreach flavour,$(FLAVOURS),\
               $(addprefix $(BUILD)/$(flavour)/test/,\
                   $(filter-out $(if $(filter tsan,$(flavour)),$(UNTHREADED_TESTS)),$(notdir $(C_TESTS))))) \
           $(C_TESTS)
chosen = $(if $(ONLY),$(foreach suite,$1,$(if $(strip $(foreach word,$(ONLY),$(findstring $(word),$(suite)))),$(suite))),$1)
test_needs = $(foreach suite,$(call chosen,$(pytest_suites)),$(TEST_NEEDS_$(suite)))

# Suites spend much of their time waiting, so one more runs than there are processors.
.PHONY: test test-full
test: SUITE_SECONDS ?= 1500
test-full: SUITE_SECONDS ?= 2400
test-full: export S3CKPT_TEST_FULL := 1
test test-full:
	@scripts/setup test
	+@$(PARALLEL_MAKE) test-programs $(test_needs)
	+@$(foreach flavour,$(FLAVOURS),$(if $(filter $(BUILD)/$(flavour)/%,$(call chosen,$(c_suites))),\
	    $(PARALLEL_MAKE) FLAVOUR=$(flavour) BUILD=$(BUILD)/$(flavour) test-programs &&)) true
	@tools=$$(scripts/setup python) && unset MAKEFLAGS MAKELEVEL MFLAGS && S3CKPT_BUILD=$(BUILD) \
	    $$tools/bin/python scripts/run_tests.py --logs $(BUILD)/logs --jobs $$(($(JOBS) + 1)) --timeout $(SUITE_SECONDS) \
	    $(foreach suite,$(call chosen,$(pytest_suites)),--pytest $(suite) "$(call pytest_command,$(suite))") \
	    $(addprefix --skip=,$(call chosen,$(skipped_suites))) -- $(call chosen,$(c_suites))

$(BUILD)/test/test_hangs: EXTRA_LIBS += -Wl,--wrap=pread
$(BUILD)/test/test_dir_store: EXTRA_LIBS += -Wl,--wrap=fsync,--wrap=renameat,--wrap=pwritev
ALLOCATORS := malloc calloc realloc aligned_alloc strdup strndup vasprintf mmap pthread_create \
              ZSTD_createCCtx ZSTD_createDCtx curl_easy_init curl_slist_append
$(BUILD)/test/test_allocation: EXTRA_LIBS += $(ALLOCATORS:%=-Xlinker --wrap=%)
$(BUILD)/test/test_retain_directory: EXTRA_LIBS += -Wl,--wrap=clock_wall_ms
