/*
 * These functions find the checkpoints of a series from listings alone. A failed listing is always an error.
 */
#ifndef SERIES_SCAN_H
#define SERIES_SCAN_H

#include "base/size.h"
#include "series/series.h"

/* A head names the checkpoint that a folder holds, which is its highest manifest. */
struct head {
    char name[NAME_SIZE];
    int64_t step; /* The name template gives this. It is S3CKPT_NO_STEP if the name does not match. */
    struct commit_id id;
};

/* Finds the checkpoint in one folder. Fails with S3CKPT_NOT_FOUND if the folder has no manifest. */
s3ckpt_status series_head(struct series *series, const char *name, struct head *head,
                          const struct call *call);

typedef ARRAY(struct head) head_list;

/*
 * Lists the checkpoints of the series, ordered by timeline and step. The last is no older than the checkpoint
 * that was the latest when the call began, whatever is committed and pruned meanwhile. Free the items
 * whatever happens.
 */
s3ckpt_status series_scan(struct series *series, head_list *heads, const struct call *call);

/* These are the two halves of series_scan. The first gives the folders by step, before any is looked into. */
s3ckpt_status series_list(struct series *series, head_list *heads, const struct call *call);
s3ckpt_status series_scan_listed(struct series *series, head_list *heads, const struct call *call);

/*
 * Finds the latest checkpoint among the steps above `step`, in one pass that may miss one. Its timeline is 0
 * if there is none.
 */
s3ckpt_status series_glance(struct series *series, int64_t step, struct head *top, const struct call *call);

/* Finds the latest checkpoint. Its timeline is 0 if the series is empty. */
s3ckpt_status series_top(struct series *series, struct head *top, const struct call *call);

#endif
