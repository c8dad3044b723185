# `make demo` runs the main job with no account and no GPU. `make demo ROOT=s3://bucket/prefix` uses your own store.

.PHONY: demo
demo:
	@scripts/setup demo
	+@$(PARALLEL_MAKE) all $(BUILD)/examples/trainer
	@scripts/demo $(BUILD) $(if $(filter command line,$(origin ROOT)),'$(ROOT)')
