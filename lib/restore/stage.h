/* One thread's way to the GPU: a pinned block that is filled with chunks, copied from, and then used again.
 */
#ifndef RESTORE_STAGE_H
#define RESTORE_STAGE_H

#include "root.h"

/* Zero it and set `root`. */
struct stage {
    s3ckpt_root *root;
    char *block;
    size_t used;
    uint64_t
        devices; /* a bit for each that may be copying from the block; the caller sets it before submitting */
    double waited;
};

/* Room for one chunk. If the block is full, this waits for its copies. */
s3ckpt_status stage_room(struct stage *stage, size_t size, char **room, const struct call *call);
/* Waits for the copies and gives the block back. */
s3ckpt_status stage_end(struct stage *stage, s3ckpt_error *error);

#endif
