/*
 * These functions work out which checkpoint a caller means. A folder that was copied to another step's name
 * is not part of the series, and can only be chosen by name.
 */
#ifndef SERIES_CHOOSE_H
#define SERIES_CHOOSE_H

#include "series/scan.h"

/* Gives the folder that a public call means by a step and an optional name. */
s3ckpt_status series_folder_name(const struct series *series, int64_t step, const char *name,
                                 char folder[NAME_SIZE], s3ckpt_error *error);

/* The checkpoint is probably the first of these that has a manifest. A save that crashed leaves none. */
struct guess {
    char names[2][NAME_SIZE]; /* Those that are not used are empty. */
};

/*
 * Guesses which folder choose_first will choose, in at most one listing. `guess` must be zeroed.
 * Pass `listed` on to choose_first, and free its items whatever happens.
 */
s3ckpt_status choose_likely(struct series *series, int64_t step, const char *name, head_list *listed,
                            struct guess *guess, const struct call *call);

/*
 * Finds the checkpoint called `name`, or if that is NULL the one of `step`, which may be S3CKPT_LATEST.
 * S3CKPT_NOT_FOUND always means that there is no such checkpoint. `listed` is NULL, or comes from
 * choose_likely.
 */
s3ckpt_status choose_first(struct series *series, int64_t step, const char *name, head_list *listed,
                           struct head *head, const struct call *call);

/*
 * Replaces *head by the checkpoint to fall back to. That comes earlier in the series, and is never a higher
 * step that a rewind abandoned.
 */
s3ckpt_status choose_older(struct series *series, struct head *head, const struct call *call);

/*
 * Finds the latest checkpoint, given the one that was so before. It mostly takes two requests however long
 * the series is, since it does not notice where that one has been replaced or removed.
 */
s3ckpt_status choose_newer(struct series *series, const struct head *known, struct head *head,
                           const struct call *call);

#endif
