/* Filling the ranks' states together. */
#ifndef RESTORE_SHARE_H
#define RESTORE_SHARE_H

#include "restore/plan.h"

/*
 * Every rank calls it, once all have a good plan for the same checkpoint. It returns this rank's own result;
 * the ranks compare those afterwards.
 */
s3ckpt_status restore_shared(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, void *stream,
                             const struct call *call);

#endif
