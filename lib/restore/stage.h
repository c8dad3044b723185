/* One thread's way to the GPU: a pinned block that is filled with chunks, copied from, and used again. */
#ifndef RESTORE_STAGE_H
#define RESTORE_STAGE_H

#include "restore/plan.h"

/* Zero it and set `root`. */
struct stage {
    s3ckpt_root *root;
    char *block;
    size_t used;
    uint64_t devices; /* a bit for each that may be copying from the block */
    double waited;
};

/* Room for one chunk. If the block is full, this waits for its copies. */
s3ckpt_status stage_room(struct stage *stage, size_t size, char **room, const struct call *call);
/* Fills the origin's target, if it has one, from a checked chunk. For a GPU, `raw` is room of this stage. */
s3ckpt_status stage_place(struct stage *stage, const struct origin *origin, const struct read *read,
                          const char *raw, s3ckpt_error *error);
/* Waits for the copies and gives the block back. */
s3ckpt_status stage_end(struct stage *stage, s3ckpt_error *error);

#endif
