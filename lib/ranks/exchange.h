/*
 * The ranks exchange small values inside calls that they all make, on the calling thread. They use the root's
 * collective where it has one, and otherwise notes in the store.
 */
#ifndef RANKS_EXCHANGE_H
#define RANKS_EXCHANGE_H

#include "ranks/ranks.h"

#define EXCHANGE_GATHER_LIMIT 64

s3ckpt_status exchange_share(struct ranks *ranks, void *data, size_t size, int from_rank,
                             const struct call *call);
/* Fills `all` with `size` bytes from each rank in order. `size` is at most EXCHANGE_GATHER_LIMIT. */
s3ckpt_status exchange_gather(struct ranks *ranks, const void *mine, void *all, size_t size,
                              const struct call *call);

#endif
