/* The simulated driver: device, managed and pinned memory. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/transfer.h"
#include "test/sim/internal.h"

enum region_kind { DEVICE, MANAGED, PINNED };

struct region {
    struct region *next;
    enum region_kind kind;
    int device;
    char *start;
    size_t size;
    char *bytes; /* of device memory, whose own addresses are mapped without access */
    bool adopted;
};

static struct region *regions;

static struct region *overlapping(const void *start, size_t size)
{
    for (struct region *region = regions; region; region = region->next)
        if ((uintptr_t)start < (uintptr_t)region->start + region->size &&
            (uintptr_t)region->start < (uintptr_t)start + size)
            return region;
    return NULL;
}

static bool holds(const struct region *region, const char *start, size_t size)
{
    return region && start >= region->start && size <= region->size - (size_t)(start - region->start);
}

static struct region *add(enum region_kind kind, int device, char *start, size_t size, char *bytes)
{
    struct region *region = allocate(sizeof *region);
    *region = (struct region){regions, kind, device, start, size, bytes, false};
    return regions = region;
}

static void drop(struct region *region)
{
    struct region **link = &regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    free(region);
}

void *sim_device_bytes(const void *address, size_t size)
{
    const struct region *region = overlapping(address, 1);
    if (holds(region, address, size) && region->kind != PINNED)
        return region->bytes + ((const char *)address - region->start);
    sim_violation("device memory is used outside an allocation");
    return NULL;
}

CUresult memory_pinned(const void *data, size_t size, bool *pinned)
{
    const struct region *region = overlapping(data, size);
    *pinned = region != NULL;
    if (region && (region->kind != PINNED || !holds(region, data, size)))
        return violate(CUDA_ERROR_INVALID_VALUE, "a copy's host side is not inside one registration");
    return CUDA_SUCCESS;
}

/* A spare byte keeps the address after an allocation from belonging to the next. */
static char *map(size_t size, int access)
{
    char *memory = mmap(NULL, size + 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    return memory;
}

static CUresult device_allocate(CUdeviceptr *address, size_t size, enum region_kind kind)
{
    CUresult result = size ? streams_check_capture() : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    char *bytes = map(size, PROT_READ | PROT_WRITE), *start = kind == MANAGED ? bytes : map(size, PROT_NONE);
    add(kind, context_current()->device, start, size, bytes);
    sim.counts.allocations++;
    sim.counts.device_allocations += !call_is_trainers();
    *address = (uintptr_t)start;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    ENTRY(IN_CONTEXT, device_allocate(address, size, DEVICE));
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags)
{
    ENTRY(IN_CONTEXT,
          flags == CU_MEM_ATTACH_GLOBAL ? device_allocate(address, size, MANAGED) : CUDA_ERROR_INVALID_VALUE);
}

/* As the real call does, it first waits for the device. */
static CUresult device_free(void *start)
{
    streams_finish();
    struct region *region = overlapping(start, 1);
    if (!region || region->start != start || region->kind == PINNED || region->adopted)
        return violate(CUDA_ERROR_INVALID_VALUE, "what is freed is no allocation");
    munmap(region->bytes, region->size + 1);
    if (region->kind == DEVICE)
        munmap(region->start, region->size + 1);
    drop(region);
    sim.counts.allocations--;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    ENTRY(RELEASING, device_free(host_pointer(address)));
}

static void disown(void *data, size_t size)
{
    for (struct region *region; (region = overlapping(data, size)) && region->adopted;) {
        if (streams_touch(region->start, region->size))
            sim_violation("adopted memory is given up under a queued copy");
        drop(region);
    }
}

static void adopt(void *data, size_t size, int device)
{
    const struct region *known = overlapping(data, size);
    if (size == 0 || (known && known->start == data && known->size == size && known->device == device))
        return;
    disown(data, size);
    if (overlapping(data, size))
        sim_violation("the driver's own memory is adopted");
    else
        add(MANAGED, device, data, size, data)->adopted = true;
}

void sim_adopt(void *data, size_t size, int device)
{
    UNDER_LOCK(adopt(data, size, device));
}

void sim_disown(void *data)
{
    UNDER_LOCK(disown(data, 1));
}

static CUresult pin(void *data, size_t size, unsigned flags)
{
    while (sim.pinning_held)
        call_yield();
    CUresult result = sim.refuse_pinning ? CUDA_ERROR_OUT_OF_MEMORY : streams_check_capture();
    if (result != CUDA_SUCCESS)
        return result;
    if (size == 0 || overlapping(data, size) || flags != CU_MEMHOSTREGISTER_PORTABLE)
        return violate(CUDA_ERROR_INVALID_VALUE,
                       "a registration is empty, overlaps another or is not portable");
    add(PINNED, context_current()->device, data, size, NULL);
    sim.counts.registrations++;
    sim.counts.pins++;
    sim.counts.pinned_bytes += size;
    double seconds = (double)size * SIM_PIN_SECONDS_PER_BYTE;
    sim.counts.pin_seconds += seconds;
    sim.counts.main_thread_pin_seconds += syscall(SYS_gettid) == getpid() ? seconds : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister_v2(void *data, size_t size, unsigned flags)
{
    ENTRY(IN_CONTEXT, pin(data, size, flags));
}

static CUresult unpin(void *data)
{
    while (sim.hung)
        call_yield();
    struct region *region = overlapping(data, 1);
    if (!region || region->start != data || region->kind != PINNED)
        return violate(CUDA_ERROR_INVALID_VALUE, "what is unregistered is no registration");
    if (!context_current() && !sim.dead)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (streams_touch(region->start, region->size))
        return violate(CUDA_ERROR_INVALID_VALUE, "memory is unregistered under a queued copy");
    drop(region);
    sim.counts.registrations--;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *data)
{
    ENTRY(RELEASING, unpin(data));
}

/* Memory that the driver does not know leaves the answers unwritten. */
static CUresult describe(unsigned count, const CUpointer_attribute *asked, void **answers, void *address)
{
    const struct region *region = overlapping(address, 1);
    for (unsigned i = 0; region && i < count; i++) {
        if (asked[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)answers[i] = region->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        else if (asked[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(bool *)answers[i] = region->kind == MANAGED;
        else if (asked[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)answers[i] = region->device;
        else if (asked[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)answers[i] = (uintptr_t)region->start;
        else if (asked[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)answers[i] = region->size;
        else
            return violate(CUDA_ERROR_INVALID_VALUE, "a pointer attribute is not simulated");
    }
    return region ? CUDA_SUCCESS : sim.foreign_result;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *asked, void **answers,
                                CUdeviceptr address)
{
    ENTRY(ANY_TIME, describe(count, asked, answers, host_pointer(address)));
}
