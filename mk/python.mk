# `make python` puts the library in python/s3ckpt, so that PYTHONPATH=python works without `pip install .`.

torch_python = $$(scripts/setup-torch $1)
PYTHON_BUILT := python/s3ckpt/_built/__init__.py

.PHONY: python lint-package
python: $(PYTHON_BUILT)

$(PYTHON_BUILT): $(BUILD)/lib/libs3ckpt.so $(BUILD)/bin/s3ckpt python/build_native.py $(wildcard lib/include/*.h)
	$(torch_python) python/build_native.py $(BUILD) $(@D)

LINT_TARGETS += lint-package
lint-package:
	$(torch_python) -m mypy --config-file python/mypy.ini --no-error-summary python
