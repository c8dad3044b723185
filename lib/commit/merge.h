/*
 * Makes a catalog of the writers' indexes, one at a time, and checks that they add up: one form for each
 * entry, boxes that tile it, and replicas that are alike or may differ. It does no I/O.
 */
#ifndef COMMIT_MERGE_H
#define COMMIT_MERGE_H

#include "base/log.h"
#include "base/table.h"
#include "commit/receipt.h"
#include "format/catalog.h"
#include "format/index.h"

/* Empty when zeroed. */
struct merge {
    struct catalog catalog; /* whole after merge_finish; it borrows from the merge */
    uint64_t bytes, stored_bytes;
    bool has_content;  /* some writer has saved more than bookkeeping and empty entries */
    unsigned features; /* that any writer uses */
    struct table names, layouts;
    ARRAY(struct merged) entries; /* numbered as the names are */
};

/* For each writer in order: the writer, then each of its blocks. */
s3ckpt_status merge_writer(struct merge *merge, const struct receipt *receipt, const struct index_head *head,
                           s3ckpt_error *error);
s3ckpt_status merge_block(struct merge *merge, const struct index_head *head, struct wire block,
                          s3ckpt_error *error);

s3ckpt_status merge_finish(struct merge *merge, struct log *log, struct buffer *warnings,
                           s3ckpt_error *error);
void merge_free(struct merge *merge);

#endif
