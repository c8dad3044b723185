#include "engine/pool.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "codec/codec.h"

/* The driver holds a lock of its own while it pins, so the trainer gets a turn between slabs. */
#define SLAB_LIMIT GIB
#define RECLAIM_SECONDS 0.05

#define fail_forfeited(error)                                                                                \
    fail(error, S3CKPT_DEVICE, "a GPU that stopped answering holds the staging buffers")

struct slab {
    char *data;
    size_t size;
    bool pin_tried;
    int pinned_on; /* This is DEVICE_HOST if the slab is not pinned. */
};

struct pool {
    struct devices *devices;
    struct log *log;
    size_t block_size, block_limit;
    ARRAY(struct slab) slabs; /* Only the trainer's thread uses these. */
    size_t mapped;
    atomic_bool pageable;

    pthread_mutex_t lock;
    pthread_cond_t given;
    ARRAY(char *) free_blocks; /* The array has room for every block. */
    size_t forfeited;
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
                              .given = PTHREAD_COND_INITIALIZER};
    return pool;
}

/* Takes the forfeited blocks back, if no others are in use and every GPU is idle again. */
static void reclaim(struct pool *pool)
{
    LOCKED(&pool->lock);
    bool idle = pool->forfeited && pool->free_blocks.count + pool->forfeited == pool->mapped;
    for (int device = 0; idle && device < DEVICE_LIMIT; device++)
        idle = device_settle(pool->devices, device, RECLAIM_SECONDS);
    if (idle) {
        pool->forfeited = pool->free_blocks.count = 0;
        FOR_EACH (const struct slab, slab, pool->slabs)
            for (size_t at = 0; at < slab->size; at += pool->block_size)
                pool->free_blocks.items[pool->free_blocks.count++] = slab->data + at;
    }
}

void pool_free(struct pool *pool)
{
    if (!pool)
        return;
    reclaim(pool);
    for (size_t i = 0; i < pool->slabs.count && !pool->forfeited; i++) {
        const struct slab *slab = &pool->slabs.items[i];
        if (slab->pinned_on != DEVICE_HOST)
            device_unpin(pool->devices, slab->pinned_on, slab->data);
        munmap(slab->data, slab->size);
    }
    free(pool->slabs.items);
    free(pool->free_blocks.items);
    pthread_cond_destroy(&pool->given);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

size_t pool_block_size(const struct pool *pool)
{
    return pool->block_size;
}

bool pool_is_pinned(const struct pool *pool)
{
    return !atomic_load(&pool->pageable);
}

static void pin(struct pool *pool, struct slab *slab, int device, struct buffer *warnings)
{
    if (slab->pin_tried || device == DEVICE_HOST)
        return;
    s3ckpt_error error;
    slab->pin_tried = true;
    if (device_pin(pool->devices, device, slab->data, slab->size, &error) == S3CKPT_OK)
        slab->pinned_on = device;
    else if (!atomic_exchange(&pool->pageable, true))
        log_warn(pool->log, warnings,
                 "the staging buffers could not be pinned, so GPU copies will be slower: %s", error.message);
}

static bool grow(struct pool *pool, size_t blocks, int device, struct buffer *warnings)
{
    pthread_mutex_lock(&pool->lock);
    bool room = array_reserve(&pool->free_blocks, pool->mapped + blocks) && array_reserve(&pool->slabs, 1);
    pthread_mutex_unlock(&pool->lock);
    struct slab slab = {.size = blocks * pool->block_size, .pinned_on = DEVICE_HOST};
    slab.data =
        room ? mmap(NULL, slab.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
    if (slab.data == MAP_FAILED)
        return false;
    madvise(slab.data, slab.size, MADV_HUGEPAGE);
    /* Data loaders fork, and their workers must not inherit this. */
    madvise(slab.data, slab.size, MADV_DONTFORK);
    pin(pool, &slab, device, warnings);
    pool->slabs.items[pool->slabs.count++] = slab;
    pool->mapped += blocks;
    while (blocks--)
        pool_give(pool, slab.data + blocks * pool->block_size);
    return true;
}

s3ckpt_status pool_reserve(struct pool *pool, size_t wanted, int device, size_t *count,
                           struct buffer *warnings, s3ckpt_error *error)
{
    reclaim(pool);
    for (size_t i = 0; i < pool->slabs.count; i++)
        pin(pool, &pool->slabs.items[i], device, warnings);
    pthread_mutex_lock(&pool->lock);
    size_t forfeited = pool->forfeited;
    pthread_mutex_unlock(&pool->lock);
    size_t target = MIN(wanted + forfeited, pool->block_limit);
    /* If memory is short, a smaller pool still works. */
    while (pool->mapped < target) {
        size_t more = MIN(target - pool->mapped, SLAB_LIMIT / pool->block_size);
        if (!grow(pool, more, device, warnings))
            target = pool->mapped + more / 2;
    }
    *count = pool->mapped - forfeited;
    if (wanted && !*count)
        return forfeited ? fail_forfeited(error)
                         : fail(error, S3CKPT_NO_MEMORY, "there is no memory for staging buffers");
    return S3CKPT_OK;
}

static char *pop(struct pool *pool)
{
    return pool->free_blocks.count ? pool->free_blocks.items[--pool->free_blocks.count] : NULL;
}

char *pool_try(struct pool *pool)
{
    LOCKED(&pool->lock);
    return pop(pool);
}

s3ckpt_status pool_take(struct pool *pool, char **block, struct cancel *cancel, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    LOCKED(&pool->lock);
    /* If blocks were forfeited after the caller planned with them, waiting might never end. */
    while (!status && !pool->free_blocks.count)
        status =
            pool->forfeited ? fail_forfeited(error) : cancel_wait(cancel, &pool->given, &pool->lock, error);
    *block = status ? NULL : pop(pool);
    return status;
}

void pool_give(struct pool *pool, char *block)
{
    LOCKED(&pool->lock);
    pool->free_blocks.items[pool->free_blocks.count++] = block;
    pthread_cond_signal(&pool->given);
}

void pool_forfeit(struct pool *pool)
{
    LOCKED(&pool->lock);
    pool->forfeited++;
}
