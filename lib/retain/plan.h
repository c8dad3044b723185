/* Decides what stays and what goes. It makes no request and reads no clock. */
#ifndef RETAIN_PLAN_H
#define RETAIN_PLAN_H

#include "retain/slot.h"

struct rules {
    const s3ckpt_policy *policy; /* NULL keeps every checkpoint, and drops only what has been replaced */
    const char *name_template;
    int64_t now_ms;
    bool sweep;            /* open uploads were listed, so it is known which saves are idle */
    const char *own_run;   /* whose saves in flight are known to be alive; or NULL */
    const char *committed; /* a name to keep whatever happens; or NULL */
    const char *abandoned; /* a save that can no longer be committed; or NULL */
};

/* Sets every save's verdict, relied_on and stray_uploads anew. */
s3ckpt_status plan_make(slot_list *slots, const struct rules *rules, s3ckpt_error *error);

/* Drops the checkpoint with every save that came before it, or if there is none, every unfinished save. */
void plan_removal(struct slot *slot);

int64_t policy_grace_ms(const s3ckpt_policy *policy);
/* Whether what last changed then, or with 0 at an unknown time, may be swept. */
bool plan_is_idle(const struct rules *rules, int64_t changed_ms);

#endif
