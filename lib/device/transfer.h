/* A transfer is a copy between two strided arrays, reduced to as few and as long runs as possible. */
#ifndef DEVICE_TRANSFER_H
#define DEVICE_TRANSFER_H

#include "s3ckpt.h"

/* Addresses are numbers, since either side may be GPU memory or an offset for an s3ckpt_io. */
struct transfer {
    uint64_t to, from;
    size_t run; /* So many bytes are contiguous on both sides. */
    int ndim;   /* So many loops surround the run, outermost first. A single run has none. */
    int64_t count[S3CKPT_MAX_DIMS];
    int64_t to_stride[S3CKPT_MAX_DIMS], from_stride[S3CKPT_MAX_DIMS]; /* These count bytes, from 0 up. */
};

static inline void *host_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

/*
 * Drops loops of one iteration, and merges the rest where it can. Start with `run` as the size of an element.
 * An empty transfer becomes a single run of 0 bytes.
 */
void transfer_simplify(struct transfer *transfer);

size_t transfer_bytes(const struct transfer *transfer);

enum device_side { DEVICE_IS_SOURCE, DEVICE_IS_TARGET };

/*
 * A GPU copies a permuted array, such as one in channels-last order, an element at a time. This splits such a
 * transfer in two, which meet in transfer_bytes of host memory at `middle`. `link` is the GPU's part, and
 * keeps the GPU's order; `shuffle` is the host's. Returns false if the GPU's runs would be no longer.
 */
bool transfer_split(const struct transfer *transfer, enum device_side side, uint64_t middle,
                    struct transfer *link, struct transfer *shuffle);

/* Visits each iteration of the outermost `depth` loops. A visit's non-zero result ends it and is returned. */
int transfer_walk(const struct transfer *transfer, int depth,
                  int (*visit)(void *user, uint64_t to, uint64_t from), void *user);

/* Performs a transfer whose sides are both host memory. */
void transfer_on_host(const struct transfer *transfer);
/* Does the same for a destination that will not be read soon: long runs bypass the cache. */
void transfer_on_host_uncached(const struct transfer *transfer);

#endif
