/*
 * Each restoring thread reaches the GPU through one pinned block, which it fills with chunks, copies from,
 * and uses again.
 */
#ifndef RESTORE_STAGING_H
#define RESTORE_STAGING_H

#include "restore/plan.h"

/* Zero it and set `engine`. */
struct staging {
    struct engine *engine;
    char *block;
    size_t used;
    uint64_t devices; /* This has one bit for each GPU that may be copying from the block. */
    double waited;
    bool uncached; /* Set this to write host memory past the cache. */
};

/* Finds room for one chunk. If the block is full, it waits for the copies from it to end. */
s3ckpt_status staging_room(struct staging *staging, size_t size, char **room, const struct call *call);
/*
 * Fills the origin's target, if it has one, from a checked chunk. For a GPU, `raw` must come from
 * staging_room.
 */
s3ckpt_status staging_place(struct staging *staging, const struct origin *origin, const struct read *read,
                            const char *raw, s3ckpt_error *error);
/* Waits for the copies and gives the block back. */
s3ckpt_status staging_end(struct staging *staging, s3ckpt_error *error);

#endif
