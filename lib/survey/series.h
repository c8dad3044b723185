/* Which checkpoints a root holds, from listings alone. A failed listing is always an error. */
#ifndef SURVEY_SERIES_H
#define SURVEY_SERIES_H

#include "base/size.h"
#include "root.h"

/* The highest manifest in a folder. */
struct head {
    char name[NAME_SIZE];
    int64_t step; /* by the root's template, or S3CKPT_NO_STEP */
    struct commit_id id;
};

/* S3CKPT_NOT_FOUND if the folder has no manifest. */
s3ckpt_status series_head(s3ckpt_root *root, const char *name, struct head *head, const struct call *call);

typedef ARRAY(struct head) head_list;

/*
 * The root's own series, ordered by timeline and step. Its last member is no older than the checkpoint that
 * was the latest when the call began, whatever is committed and pruned meanwhile. Free the items whatever
 * happens.
 */
s3ckpt_status series_scan(s3ckpt_root *root, head_list *heads, const struct call *call);

/* The last member of the series, or a head with timeline 0 if it is empty. */
s3ckpt_status series_top(s3ckpt_root *root, struct head *top, const struct call *call);

#endif
