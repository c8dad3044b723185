/* Where a save goes in its series, and whether it may take its name. */
#ifndef COMMIT_ADMIT_H
#define COMMIT_ADMIT_H

#include "commit/commit.h"

/* Sets commit->timeline, and warns unless the save will be the latest, which *highest tells. */
s3ckpt_status admit_timeline(struct commit *commit, bool *highest, const struct call *call);

/* S3CKPT_EXISTS unless a save on `timeline` may take the place of `existing`. */
s3ckpt_status admit_over(const struct commit *commit, int64_t timeline, const struct commit_id *existing,
                         bool pinned, s3ckpt_error *error);

#endif
