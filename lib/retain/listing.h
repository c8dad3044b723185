/* A listing is an inventory with its verdicts, in the form that callers see. */
#ifndef RETAIN_LISTING_H
#define RETAIN_LISTING_H

#include "retain/inventory.h"

struct outcome {
    const s3ckpt_policy *policy; /* This gave the verdicts. It is NULL if there are none. */
    bool dry_run;
    bool keeps_versions;
};

/* On success the listing takes over the inventory and the warnings, and leaves them empty. */
s3ckpt_status listing_make(s3ckpt_listing **listing, const char *name_template, struct inventory *inventory,
                           struct buffer *warnings, const struct outcome *outcome, s3ckpt_error *error);

#endif
