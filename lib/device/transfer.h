/* A copy between two strided arrays, reduced to as few and as long runs of bytes as possible. */
#ifndef DEVICE_TRANSFER_H
#define DEVICE_TRANSFER_H

#include "s3ckpt.h"

/* Addresses are numbers, since either side may be GPU memory or an offset for an s3ckpt_io. */
struct transfer {
    uint64_t to, from;
    size_t run; /* bytes that are contiguous on both sides */
    int ndim;   /* of the loops around the run, outermost first; 0 for a single run */
    int64_t count[S3CKPT_MAX_DIMS];
    int64_t to_stride[S3CKPT_MAX_DIMS], from_stride[S3CKPT_MAX_DIMS]; /* in bytes, never negative */
};

static inline void *host_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

/*
 * Drops loops of one turn and merges the rest where it can. Start with `run` as the size of an element. A
 * transfer of nothing becomes a single run of 0 bytes.
 */
void transfer_simplify(struct transfer *transfer);

/* Visits each turn of the outermost `depth` loops, until `visit` returns other than 0, and returns that. */
int transfer_walk(const struct transfer *transfer, int depth,
                  int (*visit)(void *user, uint64_t to, uint64_t from), void *user);

/* Both sides are host memory. */
void transfer_on_host(const struct transfer *transfer);
/* The same, for a destination that will not be read soon: long runs are stored past the cache. */
void transfer_on_host_uncached(const struct transfer *transfer);

#endif
