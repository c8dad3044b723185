/* Filling the ranks' states together. What a team of replicas wants is fetched once, and broadcast. */
#ifndef RESTORE_SHARE_H
#define RESTORE_SHARE_H

#include "restore/plan.h"

/*
 * Every rank calls it, once all have a good plan for the same checkpoint, and uses the plan up. It returns
 * this rank's own result. The ranks must compare those afterwards: when one fails the others stop early, with
 * S3CKPT_OK.
 */
s3ckpt_status restore_shared(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, void *stream,
                             const struct call *call);

#endif
