# `make test-full` plays the S3 client's faults again under each sanitizer.

ifneq ($(filter test-full,$(MAKECMDGOALS)),)
PYTEST_SUITES += $(FLAVOURS:%=s3-%)
endif

s3_sanitized = env S3CKPT_BUILD=$(BUILD)/$1 $$tools/bin/python -m pytest test/s3 --ignore test/s3/test_s3_runs.py
PYTEST_COMMAND_s3-asan = $(call s3_sanitized,asan)
PYTEST_COMMAND_s3-tsan = $(call s3_sanitized,tsan)

UNTHREADED_TESTS += test_s3_parsers test_s3_retry test_s3_meter
