#include "test/support/gpu.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "device/device.h"

enum { BLOCK = 256 };

/* The driver compiles PTX itself, so the tests need no toolkit. */
static const char kernels[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry fill(.param .u64 target, .param .u64 count, .param .u32 seed) {\n"
    "  .reg .u32 block, width, thread, word, first;\n"
    "  .reg .u64 i, n, at;\n"
    "  .reg .pred inside;\n"
    "  mov.u32 block, %ctaid.x; mov.u32 width, %ntid.x; mov.u32 thread, %tid.x;\n"
    "  cvt.u64.u32 i, thread; mad.wide.u32 i, block, width, i;\n"
    "  ld.param.u64 n, [count]; setp.lt.u64 inside, i, n;\n"
    "  ld.param.u32 first, [seed]; cvt.u32.u64 word, i;\n"
    "  mad.lo.u32 word, word, 2654435761, first;\n"
    "  ld.param.u64 at, [target]; mad.lo.u64 at, i, 4, at;\n"
    "  @inside st.u32 [at], word;\n"
    "  ret;\n"
    "}\n"
    ".visible .entry spin(.param .u64 nanoseconds) {\n"
    "  .reg .u64 now, end;\n"
    "  .reg .pred early;\n"
    "  ld.param.u64 end, [nanoseconds]; mov.u64 now, %globaltimer; add.u64 end, end, now;\n"
    "again:\n"
    "  mov.u64 now, %globaltimer; setp.lt.u64 early, now, end;\n"
    "  @early bra again;\n"
    "  ret;\n"
    "}\n";

struct gpu_calls gpu;

static struct {
    CUcontext context;
    CUfunction fill, spin;
} devices[DEVICE_LIMIT], *current;

void gpu_begin_call(void)
{
    if (gpu.sim_as_trainer)
        gpu.sim_as_trainer(true);
}

void gpu_end_call(int result, const char *name)
{
    if (gpu.sim_as_trainer)
        gpu.sim_as_trainer(false);
    if (result != 0) {
        fprintf(stderr, "the trainer's %s failed with %d\n", name, result);
        abort();
    }
}

bool gpu_is_real(void)
{
    const char *choice = getenv("S3CKPT_TEST_GPU");
    return choice && strcmp(choice, "real") == 0;
}

static void *load(const char *name)
{
    if (gpu_is_real())
        return dlopen(name, RTLD_NOW);
    char program[PATH_MAX] = "", path[PATH_MAX];
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0)
        return NULL;
    text_print(path, sizeof path, "%s/sim/%s", dirname(program), name);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) {
        fprintf(stderr, "%s: run `make test-programs`\n", dlerror());
        abort();
    }
    return library;
}

#define LOAD(name, ...) gpu.name = dlsym(library, #name);
#define LOAD_TYPED(result, name, ...) LOAD(name, )

bool gpu_load(void)
{
    void *library = load("libcuda.so.1");
    if (library) {
        CUDA_CALLS(LOAD)
        TRAINER_CUDA_CALLS(LOAD)
        SIM_CALLS(LOAD_TYPED)
    }
    return library != NULL;
}

bool gpu_load_nccl(void)
{
    const char *named = gpu_is_real() ? getenv("S3CKPT_TEST_NCCL") : NULL;
    void *library = gpu_load() ? load(named ? named : "libnccl.so.2") : NULL;
    if (library) {
        NCCL_CALLS(LOAD_TYPED)
        TRAINER_NCCL_CALLS(LOAD_TYPED)
        SIM_NCCL_CALLS(LOAD_TYPED)
    }
    return library != NULL;
}

int gpu_start(void)
{
    int count = 0;
    if (!gpu_load() || gpu.cuInit(0) != CUDA_SUCCESS)
        return 0;
    GPU(cuDeviceGetCount, &count);
    if (count > 0)
        gpu_select(0);
    return count;
}

void gpu_select(int device)
{
    current = &devices[device];
    if (!current->context)
        GPU(cuDevicePrimaryCtxRetain, &current->context, device);
    GPU(cuCtxSetCurrent, current->context);
    if (!current->fill) {
        CUmodule module;
        GPU(cuModuleLoadData, &module, kernels);
        GPU(cuModuleGetFunction, &current->fill, module, "fill");
        GPU(cuModuleGetFunction, &current->spin, module, "spin");
    }
}

void *gpu_alloc(size_t size)
{
    CUdeviceptr address;
    GPU(cuMemAlloc_v2, &address, size);
    return host_pointer(address);
}

void *gpu_alloc_managed(size_t size)
{
    CUdeviceptr address;
    GPU(cuMemAllocManaged, &address, size, CU_MEM_ATTACH_GLOBAL);
    return host_pointer(address);
}

void gpu_free(void *data)
{
    GPU(cuMemFree_v2, (uintptr_t)data);
}

CUstream gpu_stream_new(void)
{
    CUstream stream;
    GPU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    return stream;
}

void gpu_write(void *to, const void *from, size_t size, CUstream stream)
{
    GPU(cuMemcpyHtoDAsync_v2, (uintptr_t)to, from, size, stream);
    GPU(cuStreamSynchronize, stream);
}

void gpu_read(void *to, const void *from, size_t size, CUstream stream)
{
    GPU(cuMemcpyDtoHAsync_v2, to, (uintptr_t)from, size, stream);
    GPU(cuStreamSynchronize, stream);
}

void gpu_fill(void *data, size_t size, uint32_t seed, CUstream stream)
{
    uint64_t count = size / 4;
    void *arguments[] = {&data, &count, &seed};
    GPU(cuLaunchKernel, current->fill, (unsigned)(count / BLOCK + 1), 1, 1, BLOCK, 1, 1, 0, stream, arguments,
        NULL);
}

void gpu_spin(double seconds, CUstream stream)
{
    uint64_t nanoseconds = (uint64_t)(seconds * 1e9);
    void *arguments[] = {&nanoseconds};
    GPU(cuLaunchKernel, current->spin, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL);
}

BULK_LOOP void host_fill(void *data, size_t size, uint32_t seed)
{
    uint32_t *words = data;
    for (size_t i = 0; i < size / 4; i++)
        words[i] = FILL_WORD(seed, i);
}

BULK_LOOP bool host_is_filled(const void *data, size_t size, uint32_t seed)
{
    const uint32_t *words = data;
    for (size_t i = 0; i < size / 4; i++)
        if (words[i] != FILL_WORD(seed, i))
            return false;
    return true;
}

bool gpu_is_filled(const void *data, size_t size, uint32_t seed, CUstream stream)
{
    void *copy = calloc(1, size);
    if (!copy)
        abort();
    gpu_read(copy, data, size, stream);
    bool filled = host_is_filled(copy, size, seed);
    free(copy);
    return filled;
}

struct sim_counts gpu_counts(void)
{
    struct sim_counts counts = {0};
    if (gpu.sim_count)
        gpu.sim_count(&counts);
    return counts;
}
