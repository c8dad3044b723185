/* The simulated driver: entering a call, faults, devices and contexts. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "test/sim/internal.h"

enum { STACK_LIMIT = 8 };

struct simulator sim = {.sticky_result = CUDA_ERROR_ILLEGAL_ADDRESS};
pthread_mutex_t sim_lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t initialised_in;
static int device_count;
static uint64_t random_state, calls_to_failure;
static enum sim_fault planned_fault;
static struct CUctx_st primaries[SIM_DEVICES], others[SIM_DEVICES];
static int retained[SIM_DEVICES];

static _Thread_local struct {
    CUcontext stack[STACK_LIMIT];
    int depth;
    CUstreamCaptureMode mode;
    CUresult late_result;
    bool trainer;
} thread;

uint64_t draw(uint64_t below)
{
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (random_state >> 33) % below;
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        abort();
    return memory;
}

void sim_violation(const char *rule)
{
    fprintf(stderr, "simulated CUDA: %s\n", rule);
    __atomic_fetch_add(&sim.counts.violations, 1, __ATOMIC_RELAXED);
}

CUresult violate(CUresult result, const char *rule)
{
    sim_violation(rule);
    return result;
}

static CUresult planned_result(void)
{
    if (thread.trainer)
        return CUDA_SUCCESS;
    sim.counts.calls++;
    if (calls_to_failure > 0 && --calls_to_failure == 0) {
        sim.counts.failed = true;
        sim.dead = planned_fault == SIM_FAIL_STICKY;
        if (!sim.dead)
            return CUDA_ERROR_UNKNOWN;
    }
    return sim.dead ? sim.sticky_result : CUDA_SUCCESS;
}

CUresult call_begin(enum call_kind kind)
{
    pthread_mutex_lock(&sim_lock);
    thread.late_result = CUDA_SUCCESS;
    if (initialised_in != getpid())
        return CUDA_ERROR_NOT_INITIALIZED;
    CUresult result = planned_result();
    if (kind == RELEASING) {
        thread.late_result = result;
        return CUDA_SUCCESS;
    }
    if (result == CUDA_SUCCESS && kind == IN_CONTEXT && !context_current())
        return violate(CUDA_ERROR_INVALID_CONTEXT, "a call needs a current context");
    return result;
}

CUresult call_end(CUresult result)
{
    if (initialised_in == getpid())
        streams_advance();
    pthread_mutex_unlock(&sim_lock);
    return result != CUDA_SUCCESS ? result : thread.late_result;
}

void call_yield(void)
{
    pthread_mutex_unlock(&sim_lock);
    usleep(100);
    pthread_mutex_lock(&sim_lock);
}

bool call_is_trainers(void)
{
    return thread.trainer;
}

bool thread_is_relaxed(void)
{
    return thread.mode == CU_STREAM_CAPTURE_MODE_RELAXED;
}

CUcontext context_current(void)
{
    return thread.depth ? thread.stack[thread.depth - 1] : NULL;
}

static void reset(uint64_t seed)
{
    sim.hung = false;
    streams_finish();
    struct sim_counts old = sim.counts;
    sim = (struct simulator){
        .counts = {old.contexts, old.streams, old.events, old.registrations, .allocations = old.allocations},
        .sticky_result = CUDA_ERROR_ILLEGAL_ADDRESS};
    calls_to_failure = 0;
    random_state = seed * 0x9e3779b97f4a7c15U;
    streams_reschedule();
}

void sim_reset(uint64_t seed)
{
    UNDER_LOCK(reset(seed));
}

void sim_count(struct sim_counts *counts)
{
    UNDER_LOCK(*counts = sim.counts);
}

void sim_fail(uint64_t nth, enum sim_fault fault)
{
    UNDER_LOCK((calls_to_failure = nth, planned_fault = fault));
}

void sim_refuse_pinning(bool refuse)
{
    UNDER_LOCK(sim.refuse_pinning = refuse);
}

void sim_sticky_result(CUresult result)
{
    UNDER_LOCK(sim.sticky_result = result);
}

void sim_foreign_result(CUresult result)
{
    UNDER_LOCK(sim.foreign_result = result);
}

void sim_hold_pinning(bool hold)
{
    UNDER_LOCK(sim.pinning_held = hold);
}

void sim_hang(bool hang)
{
    UNDER_LOCK(sim.hung = hang);
}

void sim_hold(bool hold)
{
    UNDER_LOCK(sim.held = hold);
}

void sim_as_trainer(bool trainer)
{
    thread.trainer = trainer;
}

CUcontext sim_other_context(int device)
{
    return &others[device];
}

static long setting(const char *name, long otherwise)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : otherwise;
}

static CUresult initialise(void)
{
    sim.counts.inits++;
    if (initialised_in)
        return initialised_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    device_count = (int)setting("CUDA_SIM_DEVICES", 2);
    if (device_count < 1 || device_count > SIM_DEVICES)
        return CUDA_ERROR_NO_DEVICE;
    for (int i = 0; i < device_count; i++)
        primaries[i].device = others[i].device = i;
    random_state = (uint64_t)setting("CUDA_SIM_SEED", 1) * 0x9e3779b97f4a7c15U;
    initialised_in = getpid();
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags)
{
    CUresult result;
    UNDER_LOCK(result = flags ? CUDA_ERROR_INVALID_VALUE : initialise());
    return result;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = 13000;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char **name)
{
    *name = result == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
            : result == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                                 : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult result, const char **text)
{
    *text = result == CUDA_SUCCESS ? "no error" : "simulated failure";
    return CUDA_SUCCESS;
}

static CUresult check_device(CUdevice device)
{
    return device >= 0 && device < device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetCount(int *count)
{
    ENTRY(ANY_TIME, (*count = device_count, CUDA_SUCCESS));
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTRY(ANY_TIME, check_device(*device = ordinal));
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
    ENTRY(ANY_TIME, (snprintf(name, (size_t)size, "simulated GPU"), check_device(device)));
}

CUresult cuDeviceGetPCIBusId(char *bus, int size, CUdevice device)
{
    ENTRY(ANY_TIME, (snprintf(bus, (size_t)size, "0000:%02X:00.0", 0xa0 + device), check_device(device)));
}

/* The pitch limit is far below a real GPU's, so that small tests reach it. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    ENTRY(ANY_TIME, attribute == CU_DEVICE_ATTRIBUTE_MAX_PITCH
                        ? (*value = SIM_MAX_PITCH, check_device(device))
                        : CUDA_ERROR_INVALID_VALUE);
}

static CUresult retain(CUdevice device, int change, CUcontext *context)
{
    if (check_device(device) != CUDA_SUCCESS)
        return CUDA_ERROR_INVALID_DEVICE;
    if (retained[device] + change < 0)
        return violate(CUDA_ERROR_INVALID_CONTEXT, "a primary context is released more often than retained");
    retained[device] += change;
    sim.counts.contexts += change;
    *context = &primaries[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    ENTRY(ANY_TIME, retain(device, 1, context));
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    CUcontext context;
    ENTRY(RELEASING, retain(device, -1, &context));
}

static CUresult push(CUcontext context)
{
    if (!context || thread.depth == STACK_LIMIT)
        return violate(CUDA_ERROR_INVALID_CONTEXT, "no context is pushed, or too many are");
    if (context == &primaries[context->device] && retained[context->device] == 0)
        return violate(CUDA_ERROR_INVALID_CONTEXT, "a released context is made current");
    thread.stack[thread.depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult pop(CUcontext *context)
{
    if (thread.depth == 0)
        return violate(CUDA_ERROR_INVALID_CONTEXT, "a context is popped that was never pushed");
    *context = thread.stack[--thread.depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    ENTRY(ANY_TIME, push(context));
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    ENTRY(RELEASING, pop(context));
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    ENTRY(ANY_TIME, (thread.depth -= thread.depth > 0, context ? push(context) : CUDA_SUCCESS));
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    ENTRY(ANY_TIME, (*context = context_current(), CUDA_SUCCESS));
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    ENTRY(IN_CONTEXT, (*device = context_current()->device, CUDA_SUCCESS));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode old = thread.mode;
    ENTRY(*mode == CU_STREAM_CAPTURE_MODE_RELAXED ? ANY_TIME : RELEASING,
          (thread.mode = *mode, *mode = old, CUDA_SUCCESS));
}
