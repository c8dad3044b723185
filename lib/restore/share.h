/* The ranks fill their states together. What many of them want is fetched once, and broadcast. */
#ifndef RESTORE_SHARE_H
#define RESTORE_SHARE_H

#include "ranks/ranks.h"
#include "restore/plan.h"

/*
 * Every rank calls this once all have a good plan for the same checkpoint. The plan cannot be used again. It
 * returns this rank's own result, which the ranks must then compare: when one fails, the others stop early
 * with S3CKPT_OK.
 */
s3ckpt_status restore_shared(s3ckpt_checkpoint *checkpoint, struct ranks *ranks, struct read_plan *plan,
                             void *stream, const struct call *call);

#endif
