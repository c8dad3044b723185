/* The simulated driver runs no PTX. It knows the kernels of the tests and the example by name. */
#include <string.h>

#include "device/transfer.h"
#include "test/sim/internal.h"

struct launch {
    struct work work;
    void *target;
    const float *source;
    uint64_t count;
    uint32_t seed;
    float a, b;
};

/* fill(u32 *target, u64 count, u32 seed) */
BULK_LOOP static bool fill(struct work *work)
{
    const struct launch launch = *(const struct launch *)work;
    uint32_t *words = launch.target;
    for (uint64_t i = 0; i < launch.count; i++)
        words[i] = FILL_WORD(launch.seed, i);
    return true;
}

/* blend(f32 *target, u64 count, f32 a, f32 *source, f32 b): target = a * target + b * source */
static bool blend(struct work *work)
{
    const struct launch launch = *(const struct launch *)work;
    float *target = launch.target;
    for (uint64_t i = 0; i < launch.count; i++)
        target[i] = launch.a * target[i] + launch.b * launch.source[i];
    return true;
}

/* spin(u64 nanoseconds) only moves the stream's clock. */
static struct CUfunc_st {
    const char *name;
    bool (*step)(struct work *);
} kernels[] = {{"fill", fill}, {"blend", blend}, {"spin", NULL}};

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    ENTRY(IN_CONTEXT, (*module = (CUmodule)image, CUDA_SUCCESS));
}

static CUresult find(CUfunction *function, const char *ptx, const char *name)
{
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++)
        if (strcmp(kernels[i].name, name) == 0 && strstr(ptx, name)) {
            *function = &kernels[i];
            return CUDA_SUCCESS;
        }
    return violate(CUDA_ERROR_INVALID_VALUE, "this kernel is not simulated");
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    ENTRY(ANY_TIME, find(function, (const char *)module, name));
}

static void *array_at(const void *argument, uint64_t count)
{
    return sim_device_bytes(host_pointer(*(const CUdeviceptr *)argument), count * 4);
}

static CUresult start(CUfunction function, uint64_t threads, CUstream stream, void **arguments)
{
    struct launch launch = {.work = {.step = function->step, .size = sizeof launch}};
    if (function->step) {
        launch.count = *(uint64_t *)arguments[1];
        launch.target = array_at(arguments[0], launch.count);
    } else {
        launch.work.seconds = (double)*(uint64_t *)arguments[0] * 1e-9;
    }
    if (function->step == fill)
        launch.seed = *(uint32_t *)arguments[2];
    if (function->step == blend) {
        launch.a = *(float *)arguments[2];
        launch.source = array_at(arguments[3], launch.count);
        launch.b = *(float *)arguments[4];
    }
    if (threads < launch.count || (function->step && !launch.target) ||
        (function->step == blend && !launch.source))
        return violate(CUDA_ERROR_INVALID_VALUE, "a kernel has too few threads or a bad array");
    struct launch *queued = allocate(sizeof *queued);
    *queued = launch;
    return stream_add(stream_resolve(stream), &queued->work);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **arguments, void **extra)
{
    bool plain = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && !shared && !extra;
    ENTRY(IN_CONTEXT,
          plain ? start(function, (uint64_t)grid_x * block_x, stream, arguments) : CUDA_ERROR_INVALID_VALUE);
}
