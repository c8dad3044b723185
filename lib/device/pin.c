/* Memory is pinned by registering it, which is cheaper than cuMemHostAlloc and locks the driver for less. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/mempolicy.h>

#include "device/lane.h"

enum { NODE_LIMIT = 1024, WORD_BITS = 8 * sizeof(unsigned long) };

/* Returns the NUMA node that the GPU is attached to, or -1. */
static long node_of(const struct lane *lane)
{
    char bus[32] = "", path[96], text[16] = "";
    if (lane->driver->cuDeviceGetPCIBusId(bus, sizeof bus - 1, lane->device) != CUDA_SUCCESS)
        return -1;
    for (char *c = bus; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    text_print(path, sizeof path, "/sys/bus/pci/devices/%s/numa_node", bus);
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    long node = fgets(text, sizeof text, file) ? strtol(text, NULL, 10) : -1;
    fclose(file);
    return node;
}

/* A policy from the trainer or numactl wins. A container may forbid these calls, which is harmless. */
static void prefer_node(void *data, size_t size, long node)
{
    int policy = MPOL_DEFAULT;
    if (node < 0 || node >= NODE_LIMIT || syscall(SYS_get_mempolicy, &policy, NULL, 0, NULL, 0) != 0 ||
        policy != MPOL_DEFAULT)
        return;
    unsigned long nodes[NODE_LIMIT / WORD_BITS] = {0};
    nodes[node / WORD_BITS] = 1UL << (node % WORD_BITS);
    syscall(SYS_mbind, data, size, MPOL_PREFERRED, nodes, NODE_LIMIT + 1, 0);
}

static void fault_in(char *data, size_t size)
{
#ifdef MADV_POPULATE_WRITE
    if (madvise(data, size, MADV_POPULATE_WRITE) == 0)
        return;
#endif
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t at = 0; at < size; at += page)
        __atomic_fetch_add((volatile char *)data + at, 0, __ATOMIC_RELAXED);
}

s3ckpt_status lane_pin(const struct lane *lane, void *data, size_t size, s3ckpt_error *error)
{
    prefer_node(data, size, node_of(lane));
    madvise(data, size, MADV_HUGEPAGE);
    /* Data loaders fork, and the kernel would copy every pinned page for each of them. */
    madvise(data, size, MADV_DONTFORK);
    fault_in(data, size);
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
