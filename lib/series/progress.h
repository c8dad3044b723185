/*
 * The ranks of a slow save tell how far they are, each in a note that it renews:
 *
 *     .s3ckpt/RUN/progress-SAVE-RANK-WORLD-EXPECTED-BYTES
 *
 * The note's size is the thousandths of BYTES that the rank has sent, so one listing tells everything.
 * EXPECTED is 1 if every rank keeps its note until the commit. Nothing but the display depends on these
 * notes.
 */
#ifndef SERIES_PROGRESS_H
#define SERIES_PROGRESS_H

#include "format/keys.h"
#include "store/store.h"

struct rank_progress {
    int rank, world_size;
    bool expected;
    uint64_t bytes;
    double fraction;
};

struct key progress_key(const char *save, const struct rank_progress *own);
s3ckpt_status progress_post(struct store *store, const char *save, const struct rank_progress *own,
                            const struct call *call);
/* Adds up the notes of all ranks but `except`, which may be -1. With none, `ranks_counted` is 0. */
s3ckpt_status progress_read(struct store *store, const char *save, int except, s3ckpt_progress *progress,
                            const struct call *call);
void progress_add(s3ckpt_progress *progress, const struct rank_progress *rank);

#endif
