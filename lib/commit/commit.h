/* Turning the writers' stored indexes into a checkpoint. Calls here need both their traffic and their error.
 */
#ifndef COMMIT_COMMIT_H
#define COMMIT_COMMIT_H

#include "commit/receipt.h"
#include "survey/series.h"

/* Where a save goes in its series. Zero for a named checkpoint. */
struct placement {
    int64_t timeline;
    bool latest;
    struct head top; /* the last of the series, if it was looked for */
};

/* One rank's side of one save. */
struct commit {
    s3ckpt_root *root;
    char name[NAME_SIZE], save[SAVE_ID_SIZE];
    uint32_t round; /* the count of the root's saves before this one */
    uint32_t nonce;
    int64_t step;
    int64_t asked_ms; /* when the save was called, by clock_wall_ms */
    bool named, replace;
    bool publishes; /* this rank writes the manifest */
    char *metadata;

    /* What came of it. */
    struct commit_id found; /* the checkpoint under its name when it began, or zero */
    bool exposed; /* a manifest may come to refer to this rank's objects, so only the sweep may delete them */
    bool catalog_sent;
    struct placement place; /* on other ranks a guess, until the outcome gives the timeline */
    s3ckpt_spread upload_seconds;
    struct buffer warnings;
};

/*
 * Before any upload: places the save in its series, so that a stall later on cannot move it to the timeline
 * of a successor. S3CKPT_EXISTS if the name is taken and may not be replaced.
 */
s3ckpt_status commit_precheck(struct commit *commit, const struct call *call);

/*
 * On the coordinator, with one receipt for each rank in order, and perhaps one more. Checks the indexes
 * against each other, writes the catalog and the manifest, and checks that every object is still there.
 */
s3ckpt_status commit_publish(struct commit *commit, const struct receipt *receipts, size_t count,
                             const struct call *call);

/* After a failure that may have hidden a success: whether this save is the checkpoint, whole and unmarked. */
bool commit_landed(struct commit *commit);

#endif
