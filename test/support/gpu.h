/*
 * A trainer's side of the GPU, over the simulated driver or a real one. The library then finds the same
 * driver by its ordinary path. A call that fails ends the program.
 */
#ifndef SUPPORT_GPU_H
#define SUPPORT_GPU_H

#include "test/sim/sim.h"

/* The sim_ members are NULL on real hardware. */
extern struct gpu_calls {
#define X(name, ...) CUresult (*name)(__VA_ARGS__);
    CUDA_CALLS(X)
    TRAINER_CUDA_CALLS(X)
#undef X
#define X(result, name, ...) result (*name)(__VA_ARGS__);
    NCCL_CALLS(X)
    TRAINER_NCCL_CALLS(X)
    SIM_CALLS(X)
    SIM_NCCL_CALLS(X)
#undef X
} gpu;

/* Makes a driver or NCCL call as the trainer. */
#define GPU(call, ...) (gpu_begin_call(), gpu_end_call((int)gpu.call(__VA_ARGS__), #call))
void gpu_begin_call(void);
void gpu_end_call(int result, const char *name);

/* Whether S3CKPT_TEST_GPU=real asks for real hardware. Otherwise the libraries come from sim/ beside the
 * program. */
bool gpu_is_real(void);
/* These load without initialising, and are false if the library is missing. S3CKPT_TEST_NCCL may name the
 * real NCCL. */
bool gpu_load(void);
bool gpu_load_nccl(void);
/* Loads and initialises the driver, makes GPU 0 current, and returns the number of GPUs, which may be 0. */
int gpu_start(void);

/* Makes the GPU current. The calls below act on the current one. */
void gpu_select(int device);
void *gpu_alloc(size_t size);
void *gpu_alloc_managed(size_t size);
void gpu_free(void *data);
CUstream gpu_stream_new(void);

/* Both wait for the stream, and for the copy. */
void gpu_write(void *to, const void *from, size_t size, CUstream stream);
void gpu_read(void *to, const void *from, size_t size, CUstream stream);

/* Queue kernels. After the first, word i is FILL_WORD(seed, i). */
void gpu_fill(void *data, size_t size, uint32_t seed, CUstream stream);
void gpu_spin(double seconds, CUstream stream);
void host_fill(void *data, size_t size, uint32_t seed);
/* Whether the memory, on the host or after the stream's work on the GPU, is as gpu_fill leaves it. */
bool host_is_filled(const void *data, size_t size, uint32_t seed);
bool gpu_is_filled(const void *data, size_t size, uint32_t seed, CUstream stream);

struct sim_counts gpu_counts(void);

#endif
