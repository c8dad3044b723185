/*
 * A root's staging memory, in blocks of one size. It grows to what saves need, never past its budget, and is
 * mapped and pinned once. Pages that nothing has touched take no memory.
 */
#ifndef PIPELINE_POOL_H
#define PIPELINE_POOL_H

#include "base/size.h"
#include "device/device.h"

#define POOL_MIN_BUDGET (4 * MIB)

struct pool;

struct pool *pool_new(uint64_t budget, struct devices *devices, struct log *log);
void pool_free(struct pool *pool);

/* A whole number of the largest chunks. */
size_t pool_block_size(const struct pool *pool);

/*
 * On the calling thread. Grows to `wanted` blocks as far as the budget allows, and tells how many there are.
 * Unless `device` is DEVICE_HOST it pins them, or warns that it could not.
 */
s3ckpt_status pool_reserve(struct pool *pool, size_t wanted, int device, size_t *count,
                           struct buffer *warnings, s3ckpt_error *error);

/* False once pinning has failed for any block. */
bool pool_is_pinned(const struct pool *pool);

/* NULL if no block is free. */
char *pool_try(struct pool *pool);
/* Waits until a block is given back. */
s3ckpt_status pool_take(struct pool *pool, char **block, struct cancel *cancel, s3ckpt_error *error);
void pool_give(struct pool *pool, char *block);
/* In place of pool_give, for a block that a stuck GPU may still touch. It is not used or unmapped until every
 * GPU is idle. */
void pool_forfeit(struct pool *pool);

#endif
