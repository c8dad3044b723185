/* A series' own policy is the one that its latest checkpoint with a policy recorded. */
#ifndef RETAIN_RECORDED_H
#define RETAIN_RECORDED_H

#include "retain/inventory.h"
#include "retain/plan.h"

/*
 * Finds the series' policy in an inventory that has been examined in full. *policy borrows its metric from
 * there. Where there is none to apply, this warns, and returns false.
 */
bool recorded_policy(const struct series *series, const struct inventory *inventory, s3ckpt_policy *policy,
                     struct buffer *warnings);

/* Plans an inventory that was examined for another policy. */
s3ckpt_status recorded_plan(struct inventory *inventory, const struct rules *rules, s3ckpt_error *error);

/*
 * Warns of the checkpoints that these rules drop and the series' own policy keeps. It sorts the inventory,
 * and leaves its scores and verdicts as these rules give them.
 */
s3ckpt_status recorded_compare(const struct series *series, struct inventory *inventory,
                               const struct rules *rules, struct buffer *warnings, s3ckpt_error *error);

#endif
