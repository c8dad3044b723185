/* Where a save goes in its series, and whether it may take its name. */
#ifndef COMMIT_ADMIT_H
#define COMMIT_ADMIT_H

#include "commit/commit.h"

/* After the commit: warns if the save is not the latest checkpoint, and remembers if it is. */
void admit_report(struct commit *commit, const struct call *call);

/* S3CKPT_EXISTS unless the save may take the place of `existing`. */
s3ckpt_status admit_over(const struct commit *commit, const struct commit_id *existing, bool pinned,
                         s3ckpt_error *error);

#define fail_overtaken(commit, error)                                                                        \
    fail(error, S3CKPT_EXISTS, "another job saved %s at the same time, and its checkpoint counts",           \
         (commit)->name)

#endif
