# `make bench` measures, and `make bench-page` puts what it measured into docs/. See scripts/bench/README.md.
# ONLY="minio codec" picks sections, ROUNDS=N sets the runs of each contestant, and SCALE=0.05 is a quick trial.
#
# Most sections are in scripts/bench/sections.py. A section that is a program of its own is added like this:
#   BENCH_SECTIONS += NAME        BENCH_COMMAND_NAME runs it; it sees SCALE and prints Markdown
#   BENCH_NEEDS_NAME += TARGET    the target is made before the section runs

SCALE ?= 1
BENCH_NEEDS_connector += python
BENCH_NEEDS_s3fs += python
BENCH_NEEDS_aws_connector += python
BENCH_NEEDS_streamer += python

BENCH_SECTIONS += torch ranks prune delta
BENCH_NEEDS_delta += python
BENCH_COMMAND_delta = $(bench_path) $$(scripts/setup over-torch delta-peers -r scripts/bench/delta-requirements.txt)/bin/python \
    scripts/bench/delta.py $(BUILD)
BENCH_NEEDS_torch += python
BENCH_COMMAND_torch = scripts/s3-server sh -c \
    'PYTHONPATH=python $(torch_python) scripts/bench/blocked_time.py $$S3CKPT_TEST_S3'
BENCH_COMMAND_ranks = TMPDIR=/dev/shm $(BUILD)/bench/rank_scale
BENCH_COMMAND_prune = scripts/s3-server $(BUILD)/bench/prune_scale

bench_added = $(if $(ONLY),$(filter $(ONLY),$(BENCH_SECTIONS)),$(BENCH_SECTIONS))
bench_own = $(filter-out $(BENCH_SECTIONS),$(ONLY))
bench_path = PYTHONPATH=scripts:scripts/bench:python

.PHONY: bench bench-page
bench: export SCALE := $(SCALE)
bench:
	@scripts/setup bench
	+@$(PARALLEL_MAKE) all $(BENCH_PROGRAMS) \
	    $(foreach name,$(or $(ONLY),connector s3fs $(BENCH_SECTIONS)),$(BENCH_NEEDS_$(name)))
	@$(if $(if $(ONLY),$(bench_own),all),peers=$$(scripts/setup peers) && \
	    $(bench_path) $$peers/bin/python scripts/bench/run_bench.py --build $(BUILD) --scale $(SCALE) \
	    $(if $(ROUNDS),--rounds $(ROUNDS)) $(bench_own))
	@mkdir -p $(BUILD)/bench/figures
	@$(foreach name,$(bench_added),figures=$$($(BENCH_COMMAND_$(name))) && printf '%s\n\n' "$$figures" | \
	    tee $(if $(filter 1,$(SCALE)),$(BUILD)/bench/figures/$(name).md) &&) true

bench-page:
	@$(bench_path) python3 scripts/bench/publish.py $(BUILD)/bench/figures docs $(BENCH_SECTIONS)
