/* What the rest of the library asks of retention. docs/retention.md gives the rules. */
#ifndef RETAIN_RETAIN_H
#define RETAIN_RETAIN_H

#include "root.h"

/* Takes a full-size copy of the caller's policy. */
s3ckpt_status retain_check_policy(const s3ckpt_policy *policy, s3ckpt_error *error);

/*
 * Follows a commit of `name`: deletes what it replaced, then applies the root's policy, if there is one,
 * always keeping `name`. Another thread may be using the root. Warnings are logged and added to `warnings`.
 */
s3ckpt_status retain_after_commit(s3ckpt_root *root, const char *name, struct buffer *warnings,
                                  const struct call *call);

#endif
