/*
 * The pool is a root's staging memory, in blocks of one size. It grows to what saves need, never past its
 * budget. Pages that nothing has touched take no memory. A thread of the pool's own pins them, once, in
 * slabs.
 */
#ifndef ENGINE_POOL_H
#define ENGINE_POOL_H

#include "base/log.h"
#include "base/size.h"
#include "device/device.h"

#define POOL_MIN_BUDGET (4 * MIB)

struct pool;

struct pool *pool_new(uint64_t budget, struct devices *devices, struct log *log);
/* This logs nothing. Unpinning may wait for the GPU, so it adds to `progress`, which may be NULL, as it goes.
 */
void pool_free(struct pool *pool, atomic_uint *progress);

/* A block holds a whole number of the largest chunks. */
size_t pool_block_size(const struct pool *pool);
struct devices *pool_devices(const struct pool *pool);

/* ---- For the trainer's thread ---- */

/*
 * Maps blocks up to `wanted` as far as the budget allows, and sets *count to the number that the pool has.
 * Unless `device` is DEVICE_HOST, they are pinned in the background.
 */
s3ckpt_status pool_grow(struct pool *pool, size_t wanted, int device, size_t *count, s3ckpt_error *error);
/* Faults in the blocks so far in the background, as pinning would. */
void pool_warm(struct pool *pool);
/* Waits for the work in the background. */
void pool_settle(struct pool *pool);
/* Grows the pool and, for a device, waits until it is pinned, or warns that it could not be. */
s3ckpt_status pool_reserve(struct pool *pool, size_t wanted, int device, size_t *count,
                           struct buffer *warnings, s3ckpt_error *error);

/* Returns how much of the budget the pool has left alone. */
uint64_t pool_spare_budget(const struct pool *pool);

/* ---- For any thread ---- */

/* After pool_grow for a device, waits until pinning has reached the block, with or without success. */
s3ckpt_status pool_await_pinned(struct pool *pool, const char *block, struct cancel *cancel,
                                s3ckpt_error *error);
/* Returns false once pinning has failed for any block. */
bool pool_is_pinned(const struct pool *pool);
/* If pinning has failed, the first call of this says so. */
void pool_warn_if_pageable(struct pool *pool, struct buffer *warnings);

/* Takes a block, or returns NULL if none is free. */
char *pool_try(struct pool *pool);
/* Takes the next free block only if it directly follows `block` in the same slab, so that one copy may fill
 * both. */
char *pool_try_after(struct pool *pool, const char *block);
/* Takes a block, and waits for one if none is free. */
s3ckpt_status pool_take(struct pool *pool, char **block, struct cancel *cancel, s3ckpt_error *error);
void pool_give(struct pool *pool, char *block);
/*
 * Call this in place of pool_give for a block that a stuck GPU may still touch. The block is neither used nor
 * unmapped until every GPU is idle.
 */
void pool_forfeit(struct pool *pool);

#endif
