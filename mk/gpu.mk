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

# For real hardware. `make gpu-kit` builds as `make dist` does, for any machine. gpu-kit-here packs this build.
KIT ?= $(BUILD)/gpu-kit-here
TEST_NEEDS_gpu += gpu-kit-here $(if $(filter test-full,$(MAKECMDGOALS)),$(if $(HAS_CONDA),gpu-kit))

.PHONY: gpu-kit gpu-kit-here gpu-test gpu-bench
gpu-kit-here: all $(addprefix $(BUILD)/test/,test_transfer test_gpu_race test_gpu_ranks gpu_bench) $(SIM)/libnccl.so.2
	scripts/pack-gpu-kit $(BUILD) $(KIT) $(BUNDLE)

# The bundle's compiler sees none of this system's headers and libraries, and so is shown cmocka's.
gpu-kit:
	@scripts/setup test
	+@bundle=$$(scripts/bundle) && work=$(BUILD)/gpu-kit-work/$$(basename "$$bundle") && mkdir -p $$work/cmocka && \
	    ln -sf "$$($(CC) -print-file-name=libcmocka.so)" /usr/include/cmocka.h $$work/cmocka && \
	    PKG_CONFIG_PATH= PKG_CONFIG_LIBDIR="$$bundle/lib/pkgconfig" $(PARALLEL_MAKE) gpu-kit-here FLAVOUR= BUILD=$$work \
	    KIT=$(BUILD)/gpu-kit BUNDLE="$$bundle" CC="$$bundle/bin/cc" CFLAGS=-O2 CPPFLAGS="-isystem $$work/cmocka" \
	    LDFLAGS=-L$$work/cmocka
	@du -sh $(BUILD)/gpu-kit $(BUILD)/gpu-kit.tar.gz

gpu-test gpu-bench:
	@scripts/setup test
	+@$(PARALLEL_MAKE) gpu-kit-here
	@$(KIT)/run --result $(BUILD)/$@.json $(@:gpu-%=%)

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
