/* These are the calls that saves make to apply retention. docs/retention.md gives the rules. */
#ifndef RETAIN_RETAIN_H
#define RETAIN_RETAIN_H

#include "series/folder.h"
#include "series/series.h"

/*
 * Call this after committing `name`. It deletes what that replaced, and then applies the series' policy, if
 * there is one, always keeping `name`. Warnings are logged and added to `warnings`. It sets *sweep if
 * retain_sweep is due.
 */
s3ckpt_status retain_after_commit(struct series *series, const char *name, const struct published *published,
                                  bool *sweep, struct buffer *warnings, const struct call *call);

/* Deletes what dead saves and launches have left, but no checkpoint. It may run beside later saves. */
s3ckpt_status retain_sweep(struct series *series, const struct call *call);

/*
 * Call this after a save of `name` has failed because the store is full. It deletes the `abandoned` save, if
 * given, which nobody may commit any more, and applies the series' policy. The result is added to the
 * failure's message.
 */
void retain_after_full(struct series *series, const char *name, const char *abandoned, s3ckpt_error *failure,
                       struct cancel *cancel);

#endif
