#include "engine/pool.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "codec/codec.h"
#include "engine/workers.h"

/*
 * The driver holds a lock of its own while it pins, so the trainer gets a turn between slabs. A snapshot can
 * also begin once the first is pinned.
 */
#define SLAB_LIMIT (128 * MIB)
#define RECLAIM_SECONDS 0.05

#define fail_forfeited(error)                                                                                \
    fail(error, S3CKPT_DEVICE, "a GPU that stopped answering holds the staging buffers")

struct slab {
    char *data;
    size_t size;
    bool pinned;
};

struct pool {
    struct devices *devices;
    struct log *log;
    size_t block_size, block_limit;
    atomic_bool pageable, warned;
    s3ckpt_error pin_failure; /* This is written once, before `pageable` is set. */

    /* Only the trainer's thread uses these. */
    size_t mapped;
    struct workers *preparer;
    struct task task;

    pthread_mutex_t lock; /* It guards the rest. */
    pthread_cond_t given, prepared;
    ARRAY(struct slab) slabs;
    /* Blocks that came back are taken first. Then come those never used, in the order in which they are
     * pinned. */
    ARRAY(char *) returned; /* The array has room for every block. */
    size_t fresh_slab, fresh_offset;
    size_t in_use, forfeited;
    int device;                      /* The slabs are pinned near this GPU, or with DEVICE_HOST not at all. */
    size_t pin_tried, warm, to_warm; /* These count slabs, from the first. */
    bool preparing, closing;
};

struct pool *pool_new(uint64_t budget, struct devices *devices, struct log *log)
{
    struct pool *pool = malloc(sizeof *pool);
    size_t block_size = budget < 64 * MIB ? CHUNK_MAX : 4 * CHUNK_MAX;
    if (pool)
        *pool = (struct pool){.devices = devices,
                              .log = log,
                              .block_size = block_size,
                              .block_limit = budget / block_size,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .given = PTHREAD_COND_INITIALIZER,
                              .prepared = PTHREAD_COND_INITIALIZER,
                              .device = DEVICE_HOST};
    return pool;
}

/* Takes the forfeited blocks back, if no others are in use and every GPU is idle again. */
static void reclaim(struct pool *pool)
{
    LOCKED(&pool->lock);
    bool idle = pool->forfeited && pool->in_use == pool->forfeited;
    for (int device = 0; idle && device < DEVICE_LIMIT; device++)
        idle = device_settle(pool->devices, device, RECLAIM_SECONDS);
    if (idle)
        pool->in_use = pool->forfeited = pool->returned.count = pool->fresh_slab = pool->fresh_offset = 0;
}

void pool_free(struct pool *pool, atomic_uint *progress)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_mutex_unlock(&pool->lock);
    workers_free(pool->preparer);
    reclaim(pool);
    for (size_t i = 0; i < pool->slabs.count && !pool->forfeited; i++) {
        const struct slab *slab = &pool->slabs.items[i];
        if (slab->pinned)
            device_unpin(pool->devices, pool->device, slab->data);
        munmap(slab->data, slab->size);
        if (progress)
            atomic_fetch_add(progress, 1);
    }
    free(pool->slabs.items);
    free(pool->returned.items);
    pthread_cond_destroy(&pool->given);
    pthread_cond_destroy(&pool->prepared);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

size_t pool_block_size(const struct pool *pool)
{
    return pool->block_size;
}

struct devices *pool_devices(const struct pool *pool)
{
    return pool->devices;
}

uint64_t pool_spare_budget(const struct pool *pool)
{
    return (uint64_t)(pool->block_limit - pool->mapped) * pool->block_size;
}

bool pool_is_pinned(const struct pool *pool)
{
    return !atomic_load(&pool->pageable);
}

void pool_warn_if_pageable(struct pool *pool, struct buffer *warnings)
{
    if (!pool_is_pinned(pool) && !atomic_exchange(&pool->warned, true))
        log_warn(pool->log, warnings,
                 "the staging buffers could not be pinned, so GPU copies will be slower: %s",
                 pool->pin_failure.message);
}

static bool pin(struct pool *pool, struct slab slab, int device)
{
    s3ckpt_error error;
    bool pinned = device_pin(pool->devices, device, slab.data, slab.size, &error) == S3CKPT_OK;
    if (!pinned && pool_is_pinned(pool)) {
        pool->pin_failure = error;
        atomic_store(&pool->pageable, true);
    }
    return pinned;
}

/* Hold the lock. */
static bool has_unprepared(const struct pool *pool)
{
    return pool->device == DEVICE_HOST ? pool->warm < pool->to_warm : pool->pin_tried < pool->slabs.count;
}

static void prepare(struct task *task)
{
    struct pool *pool = CONTAINER_OF(task, struct pool, task);
    LOCKED(&pool->lock);
    while (has_unprepared(pool) && !pool->closing) {
        int device = pool->device;
        size_t *next = device == DEVICE_HOST ? &pool->warm : &pool->pin_tried;
        struct slab slab = pool->slabs.items[*next];
        pthread_mutex_unlock(&pool->lock);
        if (device == DEVICE_HOST)
            host_fault_in(slab.data, slab.size);
        else
            slab.pinned = pin(pool, slab, device);
        pthread_mutex_lock(&pool->lock);
        pool->slabs.items[(*next)++] = slab;
        pthread_cond_broadcast(&pool->prepared);
    }
    pool->preparing = false;
}

static void start_preparing(struct pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    bool starting = !pool->preparing && has_unprepared(pool);
    pool->preparing |= starting;
    pthread_mutex_unlock(&pool->lock);
    if (!starting)
        return;
    pool->task.run = prepare;
    if (pool->preparer || (pool->preparer = workers_new("s3ckpt-pin", 1, false)))
        workers_submit(pool->preparer, &pool->task);
    else
        prepare(&pool->task);
}

static bool map_blocks(struct pool *pool, size_t blocks)
{
    size_t size = blocks * pool->block_size;
    char *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return false;
    madvise(data, size, MADV_HUGEPAGE);
    /* Data loaders fork, and their workers must not inherit this. */
    madvise(data, size, MADV_DONTFORK);
    LOCKED(&pool->lock);
    if (!array_reserve(&pool->returned, pool->mapped + blocks) ||
        !array_reserve(&pool->slabs, size / SLAB_LIMIT + 1)) {
        munmap(data, size);
        return false;
    }
    for (size_t at = 0; at < size; at += SLAB_LIMIT)
        pool->slabs.items[pool->slabs.count++] = (struct slab){data + at, MIN(size - at, SLAB_LIMIT), false};
    pool->mapped += blocks;
    pthread_cond_broadcast(&pool->given);
    return true;
}

static int by_falling_address(const void *a, const void *b)
{
    return COMPARE((uintptr_t) * (char *const *)b, (uintptr_t) * (char *const *)a);
}

s3ckpt_status pool_grow(struct pool *pool, size_t wanted, int device, size_t *count, s3ckpt_error *error)
{
    reclaim(pool);
    pthread_mutex_lock(&pool->lock);
    size_t forfeited = pool->forfeited;
    if (pool->device == DEVICE_HOST)
        pool->device = device;
    /* Blocks come back in any order, and a GPU fills neighbours with fewer copies. */
    if (device != DEVICE_HOST)
        array_sort(&pool->returned, by_falling_address);
    pthread_mutex_unlock(&pool->lock);
    size_t target = MIN(wanted + forfeited, pool->block_limit);
    /* If memory is short, a smaller pool still works. */
    while (pool->mapped < target && !map_blocks(pool, target - pool->mapped))
        target = pool->mapped + (target - pool->mapped) / 2;
    start_preparing(pool);
    *count = pool->mapped - forfeited;
    if (wanted && !*count)
        return forfeited ? fail_forfeited(error)
                         : fail(error, S3CKPT_NO_MEMORY, "there is no memory for staging buffers");
    return S3CKPT_OK;
}

void pool_warm(struct pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->to_warm = pool->slabs.count;
    pthread_mutex_unlock(&pool->lock);
    start_preparing(pool);
}

void pool_settle(struct pool *pool)
{
    LOCKED(&pool->lock);
    while (has_unprepared(pool))
        pthread_cond_wait(&pool->prepared, &pool->lock);
}

s3ckpt_status pool_reserve(struct pool *pool, size_t wanted, int device, size_t *count,
                           struct buffer *warnings, s3ckpt_error *error)
{
    TRY(pool_grow(pool, wanted, device, count, error));
    if (device != DEVICE_HOST) {
        pool_settle(pool);
        pool_warn_if_pageable(pool, warnings);
    }
    return S3CKPT_OK;
}

/* Hold the lock for this and the next two. */
static size_t slab_of(const struct pool *pool, const char *block)
{
    size_t i = 0;
    while ((uintptr_t)block - (uintptr_t)pool->slabs.items[i].data >= pool->slabs.items[i].size)
        i++;
    return i;
}

static char *next_free(const struct pool *pool)
{
    if (pool->returned.count)
        return pool->returned.items[pool->returned.count - 1];
    return pool->fresh_slab < pool->slabs.count
               ? pool->slabs.items[pool->fresh_slab].data + pool->fresh_offset
               : NULL;
}

static char *pop(struct pool *pool)
{
    char *block = next_free(pool);
    pool->in_use += block != NULL;
    if (pool->returned.count) {
        pool->returned.count--;
    } else if (block &&
               (pool->fresh_offset += pool->block_size) == pool->slabs.items[pool->fresh_slab].size) {
        pool->fresh_slab++;
        pool->fresh_offset = 0;
    }
    return block;
}

s3ckpt_status pool_await_pinned(struct pool *pool, const char *block, struct cancel *cancel,
                                s3ckpt_error *error)
{
    LOCKED(&pool->lock);
    for (size_t slab = slab_of(pool, block); pool->pin_tried <= slab;)
        TRY(cancel_wait(cancel, &pool->prepared, &pool->lock, error));
    return S3CKPT_OK;
}

char *pool_try(struct pool *pool)
{
    LOCKED(&pool->lock);
    return pop(pool);
}

char *pool_try_after(struct pool *pool, const char *block)
{
    LOCKED(&pool->lock);
    const struct slab *slab = &pool->slabs.items[slab_of(pool, block)];
    const char *after = block + pool->block_size;
    return after < slab->data + slab->size && next_free(pool) == after ? pop(pool) : NULL;
}

s3ckpt_status pool_take(struct pool *pool, char **block, struct cancel *cancel, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    LOCKED(&pool->lock);
    /* If blocks were forfeited after the caller planned with them, waiting might never end. */
    while (!status && !next_free(pool))
        status =
            pool->forfeited ? fail_forfeited(error) : cancel_wait(cancel, &pool->given, &pool->lock, error);
    *block = status ? NULL : pop(pool);
    return status;
}

void pool_give(struct pool *pool, char *block)
{
    LOCKED(&pool->lock);
    pool->in_use--;
    pool->returned.items[pool->returned.count++] = block;
    pthread_cond_signal(&pool->given);
}

void pool_forfeit(struct pool *pool)
{
    LOCKED(&pool->lock);
    pool->forfeited++;
}
