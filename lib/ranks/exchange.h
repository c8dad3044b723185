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

/*
 * Gives every rank the same *verdict, with its error, which is that of the lowest rank that failed. Any other
 * failure wins over damage, since damage alone is worth going past. The call itself fails only if the ranks
 * cannot meet. `times`, which may be NULL, gets the `seconds` of each rank.
 */
s3ckpt_status exchange_agree(struct ranks *ranks, s3ckpt_status *verdict, double seconds, double *times,
                             const struct call *call);

#endif
