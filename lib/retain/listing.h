/* An inventory, with the verdicts on it, as callers see it. */
#ifndef RETAIN_LISTING_H
#define RETAIN_LISTING_H

#include "retain/inventory.h"

struct outcome {
    const s3ckpt_policy *policy; /* that gave the verdicts; NULL if there are none */
    bool dry_run;
    bool keeps_versions;
};

/* On success it has taken over the inventory and the warnings, and left them empty. */
s3ckpt_status listing_make(s3ckpt_listing **listing, const char *name_template, struct inventory *inventory,
                           struct buffer *warnings, const struct outcome *outcome, s3ckpt_error *error);

#endif
