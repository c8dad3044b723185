# `make freeze` records additions to the public header in test/release/interface.txt. It refuses a break.

.PHONY: freeze
freeze:
	@PYTHONPATH=python $$(scripts/setup python)/bin/python test/release/interface.py

TEST_NEEDS_release += examples $(PYTHON_BUILT)
