/* Memory is pinned by registering it, which is cheaper than cuMemHostAlloc and locks the driver for less. */
#include <ctype.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/size.h"
#include "device/lane.h"

/* The kernel keeps other threads from mapping memory during each such step. */
#define FAULT_STEP (4 * MIB)

/* Reads the processors of the GPU's NUMA node, from a list such as "0-31,64-95". False if there are none. */
static bool find_local_cpus(const struct lane *lane, cpu_set_t *cpus)
{
    char bus[32] = "", path[96], list[4096] = "";
    if (lane->driver->cuDeviceGetPCIBusId(bus, sizeof bus - 1, lane->device) != CUDA_SUCCESS)
        return false;
    for (char *c = bus; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    text_print(path, sizeof path, "/sys/bus/pci/devices/%s/local_cpulist", bus);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    CPU_ZERO(cpus);
    for (char *at = fgets(list, sizeof list, file); at && isdigit((unsigned char)*at); at += *at == ',') {
        unsigned long cpu = strtoul(at, &at, 10), last = *at == '-' ? strtoul(at + 1, &at, 10) : cpu;
        for (; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, cpus);
    }
    fclose(file);
    return CPU_COUNT(cpus) > 0;
}

static void fault_in_step(char *data, size_t size)
{
#ifdef MADV_POPULATE_WRITE
    /* An emulator such as qemu reports success for advice that it ignores. */
    unsigned char resident;
    if (madvise(data, size, MADV_POPULATE_WRITE) == 0 && mincore(data, 1, &resident) == 0 && (resident & 1))
        return;
#endif
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t at = 0; at < size; at += page)
        __atomic_fetch_add((volatile char *)data + at, 0, __ATOMIC_RELAXED);
}

void host_fault_in(char *data, size_t size)
{
    for (size_t at = 0; at < size; at += FAULT_STEP)
        fault_in_step(data + at, MIN(size - at, FAULT_STEP));
}

/*
 * A page lands on the node of the thread that first touches it, unless the process has a memory policy.
 * Unlike mbind, which Docker's default profile denies, moving the thread there needs no capability.
 */
static void fault_in_near(const struct lane *lane, char *data, size_t size)
{
    cpu_set_t local, before;
    bool moved = find_local_cpus(lane, &local) && sched_getaffinity(0, sizeof before, &before) == 0 &&
                 sched_setaffinity(0, sizeof local, &local) == 0;
    host_fault_in(data, size);
    if (moved)
        sched_setaffinity(0, sizeof before, &before);
}

s3ckpt_status lane_pin(const struct lane *lane, void *data, size_t size, s3ckpt_error *error)
{
    madvise(data, size, MADV_HUGEPAGE);
    /* Data loaders fork, and the kernel would copy every pinned page for each of them. */
    madvise(data, size, MADV_DONTFORK);
    fault_in_near(lane, data, size);
    return LANE_CALL(lane, error, cuMemHostRegister_v2, data, size, CU_MEMHOSTREGISTER_PORTABLE);
}

void lane_unpin(const struct lane *lane, void *data)
{
    /* A leaked registration would apply to whatever is mapped here next, so a failure is retried. */
    CUstreamCaptureMode saved;
    bool entered = false;
    for (int tries = 0; tries < 2 && !entered; tries++)
        entered = lane_enter(lane, &saved, NULL) == S3CKPT_OK;
    lane->driver->cuMemHostUnregister(data);
    if (entered)
        lane_leave(lane, saved, S3CKPT_OK);
}
