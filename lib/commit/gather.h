/* Streams the writers' indexes from the store through a merge, a few at a time. */
#ifndef COMMIT_GATHER_H
#define COMMIT_GATHER_H

#include "commit/commit.h"
#include "commit/merge.h"

/* Finishes the merge, and sets commit->upload_seconds. */
s3ckpt_status gather_indexes(struct commit *commit, const struct receipt *receipts, size_t count,
                             struct merge *merge, const struct call *call);

#endif
