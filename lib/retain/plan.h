/* The plan decides what stays and what goes. It makes no request and reads no clock. */
#ifndef RETAIN_PLAN_H
#define RETAIN_PLAN_H

#include "retain/summary.h"

#define DEFAULT_GRACE_SECONDS (24 * 3600.0)

struct rules {
    /* NULL keeps every checkpoint, and drops only saves that have been replaced. */
    const s3ckpt_policy *policy;
    bool sweep_only; /* Every checkpoint is kept, and the policy gives only the grace period. */
    const char *name_template;
    int64_t now_ms;
    bool sweep;            /* Open uploads were listed, so it is known which saves are idle. */
    const char *own_run;   /* This launch's saves in flight are known to be alive. It may be NULL. */
    const char *committed; /* If set, it names a checkpoint that must stay, such as a fresh commit. */
    const char *abandoned; /* This save can no longer be committed. It may be NULL. */
};

/* Sets every save's verdict, relied_on and orphan_uploads anew. */
s3ckpt_status plan_make(summary_list *folders, const struct rules *rules, s3ckpt_error *error);

/* Drops the checkpoint with every save that came before it, or if there is none, every unfinished save. */
void plan_removal(struct folder_summary *summary);

int64_t policy_grace_ms(const s3ckpt_policy *policy);
/* A run commits its saves in order, so those of ours up to `own_latest` have ended, and the others have not.
 */
bool plan_is_own_and_alive(const struct rules *rules, const char *save, const char *own_latest);
/* True if something that last changed at this time may be swept. A time of 0 means that it is unknown. */
bool plan_is_idle(const struct rules *rules, int64_t changed_ms);

#endif
