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

/*
 * Follows a save of `name` that failed because the store is full. It deletes the `abandoned` save, if given,
 * which nobody may commit any more, and applies the root's policy. What came of that is added to the
 * failure's message.
 */
void retain_after_full(s3ckpt_root *root, const char *name, const char *abandoned, s3ckpt_error *failure,
                       struct cancel *cancel);

#endif
