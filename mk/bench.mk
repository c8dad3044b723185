# `make bench` measures; `make bench-page` writes the latest figures into docs/performance.md, which has the method.
# ONLY="minio codec" picks sections, ROUNDS=N sets the runs of each contestant, and SCALE=0.05 is a quick trial.
#
# Other mk files may add to these variables:
#   BENCH_SECTIONS += NAME        a section run by BENCH_COMMAND_NAME, which sees SCALE and prints Markdown
#   BENCH_NEEDS_NAME += TARGET    made before it runs

SCALE ?= 1
BENCH_NEEDS_connector += python
BENCH_NEEDS_s3fs += python
bench_added = $(if $(ONLY),$(filter $(ONLY),$(BENCH_SECTIONS)),$(BENCH_SECTIONS))
bench_own = $(filter-out $(BENCH_SECTIONS),$(ONLY))
run_bench = PYTHONPATH=scripts:scripts/bench:python $1 scripts/bench/run_bench.py --build $(BUILD)

.PHONY: bench bench-page
bench: export SCALE := $(SCALE)
bench:
	@scripts/setup bench
	+@$(PARALLEL_MAKE) all $(BENCH_PROGRAMS) \
	    $(foreach name,$(or $(ONLY),connector s3fs $(BENCH_SECTIONS)),$(BENCH_NEEDS_$(name)))
	@$(if $(if $(ONLY),$(bench_own),all),peers=$$(scripts/setup peers) && \
	    $(call run_bench,$$peers/bin/python) --scale $(SCALE) $(if $(ROUNDS),--rounds $(ROUNDS)) $(bench_own))
	@mkdir -p $(BUILD)/bench/figures
	@$(foreach name,$(bench_added),figures=$$($(BENCH_COMMAND_$(name))) && printf '%s\n\n' "$$figures" | \
	    tee $(if $(filter 1,$(SCALE)),$(BUILD)/bench/figures/$(name).md) &&) true

bench-page:
	@$(call run_bench,python3) --write docs/performance.md $(BENCH_SECTIONS)
