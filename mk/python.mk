# `make python` puts the library in python/s3ckpt, so that PYTHONPATH=python works without `pip install .`.

torch_python = $$(scripts/setup-torch guests)
PYTHON_BUILT := python/s3ckpt/_built/__init__.py

.PHONY: python torch-oldest torch-newest lint-package
python: $(PYTHON_BUILT)
	@scripts/setup-torch guests >/dev/null

$(PYTHON_BUILT): $(BUILD)/lib/libs3ckpt.so $(BUILD)/bin/s3ckpt python/build_native.py lib/include/s3ckpt.h
	$$(scripts/setup python)/bin/python python/build_native.py $(BUILD) $(@D)

TEST_NEEDS_format += $(PYTHON_BUILT)

PYTEST_SUITES += torch
CONDA_SUITES += torch
PYTEST_COMMAND_torch = $(torch_python) -m pytest test/torch
TEST_NEEDS_torch += python

# `make test-full` runs these on the oldest and the newest PyTorch as well. They need no other package.
TORCH_BASICS += $(patsubst %,test/torch/test_%.py,values checkpointer exact_trees exact_objects exact_ranks distributed parallelism dcp golden_torch)
ifneq ($(filter test-full,$(MAKECMDGOALS)),)
PYTEST_SUITES += torch-oldest torch-newest
CONDA_SUITES += torch-oldest torch-newest
endif
PYTEST_COMMAND_torch-oldest = $$(scripts/setup-torch oldest) -m pytest -m 'not full' $(TORCH_BASICS)
PYTEST_COMMAND_torch-newest = $$(scripts/setup-torch newest) -m pytest -m 'not full' $(TORCH_BASICS)
TEST_NEEDS_torch-oldest += python torch-oldest
TEST_NEEDS_torch-newest += python torch-newest
torch-oldest torch-newest: torch-%:
	@scripts/setup-torch $* >/dev/null

LINT_TARGETS += lint-package
lint-package:
	$(if $(HAS_CONDA),\
	    $(torch_python) -m mypy --config-file python/mypy.ini --no-error-summary python examples/torch_train.py examples/torch_follow.py,\
	    @echo "lint: the package's types are not checked, since PyTorch needs micromamba, mamba or conda")
