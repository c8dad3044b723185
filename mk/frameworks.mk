# `make test-frameworks` tests the adapters with the real trainers, which it installs. ONLY=deepspeed picks tests by name.

SEPARATE_SUITES += frameworks

.PHONY: test-frameworks test-frameworks-now
test-frameworks:
	+@$(if $(HAS_CONDA),$(MAKE) --no-print-directory test-frameworks-now,\
	    echo "test-frameworks: skipped, since there is no micromamba, mamba or conda")

test-frameworks-now:
	@scripts/setup test
	+@$(PARALLEL_MAKE) $(PYTHON_BUILT)
	@python=$$(scripts/setup-torch frameworks) && S3CKPT_BUILD=$(BUILD) \
	    $$python -m pytest -q test/frameworks $(if $(ONLY),-k '$(ONLY)')
