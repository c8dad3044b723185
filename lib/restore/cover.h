/*
 * These functions match the stored pieces of one entry with the targets that want it, and plan the reads that
 * fill those.
 */
#ifndef RESTORE_COVER_H
#define RESTORE_COVER_H

#include "format/box_tree.h"
#include "restore/plan.h"

/* A demand is the set of targets that want the same copy of one entry. */
struct demand {
    const struct catalog_entry *entry;
    int rank; /* They want this rank's copy, or with -1 the one in the catalog's layout. */
    struct read_target **targets;
    size_t count;
};

/* Builds a tree of the wanted boxes, numbered by their places in `targets`. Free it whatever happens. */
s3ckpt_status demand_tree(const struct demand *demand, struct box_tree *tree, s3ckpt_error *error);

/* Plans the reads from one writer's record alone, which holds a whole copy of the entry. */
s3ckpt_status cover_from_record(struct read_plan *plan, const s3ckpt_checkpoint *checkpoint,
                                const struct demand *demand, size_t writer, struct record record,
                                s3ckpt_error *error);

/*
 * Plans the reads from the pieces of these writers, whose records have been fetched. `own` is the record of
 * the demand's rank, or NULL, and its copies take the place of pieces with the same box. Sets *borrowed if a
 * piece was needed that this rank did not hold.
 */
s3ckpt_status cover_from_layout(struct read_plan *plan, const s3ckpt_checkpoint *checkpoint,
                                const struct demand *demand, const struct record_want *wants, size_t count,
                                const struct record *own, bool *borrowed, s3ckpt_error *error);

/* Adds every chunk of the record, with no target, so that it is only checked. */
s3ckpt_status cover_for_check(struct read_plan *plan, const s3ckpt_checkpoint *checkpoint, size_t writer,
                              struct record record, s3ckpt_error *error);

#endif
