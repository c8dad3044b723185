# The simulated CUDA driver and NCCL, which tests load from $(BUILD)/test/sim.

SIM := $(BUILD)/test/sim
test-programs: $(SIM)/libcuda.so.1 $(SIM)/libnccl.so.2

$(SIM)/libcuda.so.1: $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard test/sim/cuda_*.c))
$(SIM)/libnccl.so.2: $(BUILD)/obj/test/sim/nccl.o $(SIM)/libcuda.so.1
$(SIM)/libcuda.so.1 $(SIM)/libnccl.so.2:
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(@F) -Wl,-rpath,'$$ORIGIN' $^ -o $@

UNTHREADED_TESTS += test_transfer test_teams
$(BUILD)/test/test_gpu_stalls: EXTRA_LIBS += -Wl,--wrap=fopen,--wrap=madvise
$(BUILD)/test/test_gpu_ranks: EXTRA_LIBS += -Wl,--wrap=dlsym

# For real hardware. The kit carries its shared libraries, so a copy runs on a machine with as new a glibc.
KIT := $(BUILD)/gpu-kit
KIT_PROGRAMS := $(addprefix $(BUILD)/test/,test_transfer test_gpu_race test_gpu_ranks gpu_bench)
TEST_NEEDS_gpu += gpu-kit

.PHONY: gpu-kit gpu-test gpu-bench
gpu-kit: $(KIT)/run
$(KIT)/run: $(KIT_PROGRAMS) test/gpu/bench_dcp.py test/gpu/resume_frameworks.py examples/frameworks/toy.py test/gpu/run
	$(RM) -r $(KIT)
	mkdir -p $(KIT)/lib
	ldd $(KIT_PROGRAMS) | awk '$$2 == "=>" && $$1 !~ /^lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so/ { print $$3 }' | \
	    sort -u | xargs cp -L -t $(KIT)/lib
	cp $^ $(KIT)

gpu-test gpu-bench:
	@scripts/setup test
	+@$(PARALLEL_MAKE) gpu-kit
	@$(KIT)/run $(@:gpu-%=%)

# The CUDA and NCCL example is the one thing that needs the toolkit. Tests build it where there is one.
CUDA_HOME ?= /usr/local/cuda
TOOLKIT_CPPFLAGS := -isystem $(CUDA_HOME)/include
HAS_TOOLKIT := $(and $(wildcard $(CUDA_HOME)/include/cuda.h),$(wildcard $(CUDA_HOME)/include/nccl.h /usr/include/nccl.h))
LINT_CPPFLAGS += $(TOOLKIT_CPPFLAGS)
TEST_NEEDS_gpu += $(if $(HAS_TOOLKIT),cuda-example)

.PHONY: cuda-example
cuda-example: $(BUILD)/examples/cuda_nccl
$(BUILD)/examples/cuda_nccl: examples/cuda_nccl.c $(BUILD)/lib/libs3ckpt.a
	@mkdir -p $(@D)
	$(CC) $(PUBLIC_CPPFLAGS) $(TOOLKIT_CPPFLAGS) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBS) \
	    -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib64/stubs -lcuda -lnccl -o $@
ifeq ($(HAS_TOOLKIT),)
$(BUILD)/lint/examples/cuda_nccl.c.ok:
	@echo "lint: examples/cuda_nccl.c is not compiled, for want of the CUDA toolkit and NCCL"
endif
