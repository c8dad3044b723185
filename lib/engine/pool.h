/*
 * The pool is a root's staging memory, in blocks of one size. It grows to what saves need, never past its
 * budget, and is mapped and pinned once. Pages that nothing has touched take no memory.
 */
#ifndef ENGINE_POOL_H
#define ENGINE_POOL_H

#include "base/size.h"
#include "device/device.h"

#define POOL_MIN_BUDGET (4 * MIB)

struct pool;

struct pool *pool_new(uint64_t budget, struct devices *devices, struct log *log);
void pool_free(struct pool *pool);

/* A block holds a whole number of the largest chunks. */
size_t pool_block_size(const struct pool *pool);

/*
 * Grows the pool to `wanted` blocks as far as the budget allows, and sets *count to the number that it has.
 * Unless `device` is DEVICE_HOST it pins them, or warns that it could not. Only the trainer's thread may call
 * this.
 */
s3ckpt_status pool_reserve(struct pool *pool, size_t wanted, int device, size_t *count,
                           struct buffer *warnings, s3ckpt_error *error);

/* Returns false once pinning has failed for any block. */
bool pool_is_pinned(const struct pool *pool);

/* Takes a block, or returns NULL if none is free. */
char *pool_try(struct pool *pool);
/* Takes a block, and waits for one if none is free. */
s3ckpt_status pool_take(struct pool *pool, char **block, struct cancel *cancel, s3ckpt_error *error);
void pool_give(struct pool *pool, char *block);
/*
 * Call this in place of pool_give for a block that a stuck GPU may still touch. The block is neither used nor
 * unmapped until every GPU is idle.
 */
void pool_forfeit(struct pool *pool);

#endif
