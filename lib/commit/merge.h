/*
 * A merge builds the catalog from the writers' indexes, one at a time. It checks that each entry has one
 * dtype and shape, that its boxes tile it, and that its replicas are alike or are allowed to differ. It does
 * no I/O.
 */
#ifndef COMMIT_MERGE_H
#define COMMIT_MERGE_H

#include "base/log.h"
#include "base/table.h"
#include "commit/receipt.h"
#include "format/catalog.h"
#include "format/index.h"

/* It is empty when zeroed. */
struct merge {
    struct catalog catalog; /* This is complete after merge_finish, and borrows from the merge. */
    uint64_t bytes, stored_bytes;
    bool has_content;   /* Some writer has saved more than bookkeeping and empty entries. */
    unsigned features;  /* These are the format features that any writer uses. */
    struct table needs; /* The writers refer to these earlier saves. */
    struct table names, layouts;
    ARRAY(struct merged) entries; /* These are numbered like the names. */
};

/* For each writer in order, call merge_writer once and then merge_block for each block of its index. */
s3ckpt_status merge_writer(struct merge *merge, const struct receipt *receipt, const struct index_head *head,
                           s3ckpt_error *error);
s3ckpt_status merge_block(struct merge *merge, const struct index_head *head, struct wire block,
                          s3ckpt_error *error);

s3ckpt_status merge_finish(struct merge *merge, struct log *log, struct buffer *warnings,
                           s3ckpt_error *error);
void merge_free(struct merge *merge);

#endif
