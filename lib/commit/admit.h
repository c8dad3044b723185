/* Where a save goes in its series, and whether it may take its name. */
#ifndef COMMIT_ADMIT_H
#define COMMIT_ADMIT_H

#include "commit/commit.h"

/* Zero for a named checkpoint. */
struct placement {
    int64_t timeline;
    bool latest;
    char behind[NAME_SIZE]; /* the checkpoint that stays the latest, or empty */
};

s3ckpt_status admit_place(const struct commit *commit, struct placement *place, const struct call *call);

/* S3CKPT_EXISTS unless the save may take the place of `existing`. */
s3ckpt_status admit_over(const struct commit *commit, const struct placement *place,
                         const struct commit_id *existing, bool pinned, s3ckpt_error *error);

#define fail_overtaken(commit, error)                                                                        \
    fail(error, S3CKPT_EXISTS, "another job saved %s at the same time, and its checkpoint counts",           \
         (commit)->name)

#endif
