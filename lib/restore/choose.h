/* Which checkpoint a caller means. A copy under another step's name is no part of the series. */
#ifndef RESTORE_CHOOSE_H
#define RESTORE_CHOOSE_H

#include "survey/series.h"

/* `name` if that is given, else `step` or S3CKPT_LATEST. S3CKPT_NOT_FOUND only if there is none. */
s3ckpt_status choose_first(s3ckpt_root *root, int64_t step, const char *name, struct head *head,
                           const struct call *call);

/* The one to fall back to from *head: before it in the series, and not a higher step that a rewind abandoned.
 */
s3ckpt_status choose_older(s3ckpt_root *root, struct head *head, const struct call *call);

#endif
