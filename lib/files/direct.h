/*
 * A restore writes large files past the page cache, with O_DIRECT, since filling the cache costs more than
 * the disk's own work. Such writes must be aligned, so the bytes of each block are first gathered in memory.
 *
 * Memory is limited, and a checkpoint's shards may scatter bytes over many blocks at once. A block that finds
 * no memory is written through the cache, as its bytes come. No block is ever written in both ways.
 */
#ifndef FILES_DIRECT_H
#define FILES_DIRECT_H

#include <pthread.h>

#include "base/size.h"

/* This is a multiple of any disk's sector, and of a huge page, so no cached page spans two blocks. */
#define DIRECT_BLOCK_BYTES (2 * MIB)

/* A zeroed block has had no bytes yet. */
struct direct_block {
    char *memory;
    uint32_t filled;
    bool cached; /* The block found no memory. */
};

/* This lends memory to blocks. Its lock guards the blocks too, so any thread may call the functions below. */
struct direct_memory {
    pthread_mutex_t lock;
    char *mapped;
    size_t count, touched; /* The mapping has room for `count` blocks, and `touched` were ever lent. */
    char *returned;        /* Each buffer in this list starts with a pointer to the next. */
};

/* If that many bytes cannot be mapped, every block goes through the cache. */
void direct_memory_init(struct direct_memory *memory, uint64_t bytes);
void direct_memory_free(struct direct_memory *memory);

/*
 * Copies bytes to this offset in the block, or returns false if the caller must write them through the cache.
 * The call that completes the block sets *whole, which the caller writes and then hands to direct_release.
 */
bool direct_gather(struct direct_memory *memory, struct direct_block *block, size_t offset, const void *data,
                   size_t size, char **whole);
void direct_release(struct direct_memory *memory, char *whole);

#endif
