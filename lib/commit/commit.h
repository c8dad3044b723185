/*
 * A commit adds a checkpoint to a series. A save is admitted before any of its objects appears (admit.c).
 * Once every writer has stored its index, one rank merges the indexes into a catalog (gather.c), and writes
 * the manifest that makes the checkpoint visible (publish.c).
 *
 * The commit thread makes these calls, or runs them as side tasks. Their `call` must have both its traffic
 * and its error.
 */
#ifndef COMMIT_COMMIT_H
#define COMMIT_COMMIT_H

#include "commit/merge.h"
#include "format/manifest.h"
#include "series/folder.h"
#include "series/scan.h"

/* A placement tells where a save goes in its series. It is zero for a named checkpoint. */
struct placement {
    int64_t timeline;
    bool latest;
    struct head top; /* This is the latest checkpoint, if the series was scanned for it. */
};

/* This tells every rank of an incremental save what it may refer to. Zeroed, it allows nothing. */
struct base_choice {
    struct head previous; /* The ranks look for their chunks in this checkpoint's indexes. */
    int64_t last_step;    /* They may use its save and those that it needs, up to this step. */
    bool restart; /* The chain is full. Its first save is worth using only if it holds most of the state. */
};

/* A commit is one rank's side of one save. */
struct commit {
    struct series *series;
    char name[NAME_SIZE], save[SAVE_ID_SIZE];
    struct writer_id writer;
    int world_size;
    int64_t step;
    int64_t asked_ms; /* The save was called at this time, by clock_wall_ms. */
    bool named, replace;
    bool publishes; /* This rank writes the manifest. */
    bool incremental;
    size_t longest_chain;
    char *metadata;

    /* These are filled in as the save goes on. */
    struct commit_id found; /* This checkpoint had the name when the save began. It is zero if none had. */
    struct placement place; /* On other ranks it is a guess, until the outcome brings the timeline. */
    struct buffer index;    /* This is the rank's own index, as it was stored. */
    struct base_choice base_choice;
    need_list bases; /* The base choice allows these saves. Publishing drops those that no rank has used. */
    struct key hold; /* This is empty unless a hold may be in the store. */
    struct merge merge;
    struct manifest manifest; /* It borrows `metadata` and `bases`. */
    bool catalog_sent;
    bool exposed; /* A manifest may come to refer to this rank's objects, so only a sweep may delete them. */
    struct published published;
    s3ckpt_spread upload_seconds;
    struct buffer warnings;
};

/*
 * Places the save in its series, so that a stall later on cannot move it to the timeline of a successor.
 * Fails with S3CKPT_EXISTS if the name is taken and may not be replaced.
 */
s3ckpt_status commit_admit(struct commit *commit, const struct call *call);

/*
 * Chooses the bases of an incremental save, and holds them against deleters (bases.c). `last` is the
 * checkpoint that this launch committed last, with its manifest's text, or is zeroed. Whatever goes wrong
 * only leaves the choice empty, so that the save is written whole.
 */
void commit_choose_bases(struct commit *commit, const struct head *last, const struct buffer *last_manifest,
                         const struct call *call);
/* Call this once the manifest is there, or never will be. A hold that stays expires with the grace period. */
void commit_release_hold(struct commit *commit, struct traffic *traffic);

/*
 * Fetches the writers' indexes and checks them against each other. It takes one receipt for each rank in
 * order, and perhaps one more for entries that the committer adds. The rank's own index is not fetched.
 */
s3ckpt_status commit_gather(struct commit *commit, const struct receipt *receipts, size_t count,
                            const struct call *call);
/* Stores the catalog that was gathered. It takes a commit, and can be a side task. */
side_work commit_put_catalog;
/* Stores the catalog if that is still to do, writes the manifest, and confirms that every object is there. */
s3ckpt_status commit_publish(struct commit *commit, const struct call *call);

/*
 * Returns true if this save is the checkpoint, whole and unmarked. Call it after a failure that may have
 * hidden a success.
 */
bool commit_landed(struct commit *commit);

/* Frees everything but the warnings, which the report still needs. */
void commit_end(struct commit *commit);

/* ---- The steps of commit_publish ---- */

/* Fails, usually with S3CKPT_EXISTS, unless the save may take the place of the checkpoint `existing`. */
s3ckpt_status commit_may_replace(const struct commit *commit, const struct commit_id *existing, bool pinned,
                                 s3ckpt_error *error);
/* Makes the manifest need the bases that the ranks have used. */
s3ckpt_status commit_list_needs(struct commit *commit, s3ckpt_error *error);
/* Looks for a launch that has rewound after this one, and corrects the commit's placement. */
side_work commit_find_successor;
/*
 * Remembers that the save is the latest checkpoint, or warns that it is not. `unchecked` is NULL, or tells
 * why the search for a successor failed.
 */
void commit_report_place(struct commit *commit, const s3ckpt_error *unchecked);

#define fail_overtaken(commit, error)                                                                        \
    fail(error, S3CKPT_EXISTS, "another job saved %s at the same time, and its checkpoint counts",           \
         (commit)->name)

#endif
