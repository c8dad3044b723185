/* Runs a read plan: neighbouring chunks in one ranged request, decoded, checked and placed as they arrive. */
#ifndef RESTORE_FETCH_H
#define RESTORE_FETCH_H

#include "restore/plan.h"

struct fetch_progress {
    uint64_t done, total;
};

/*
 * Sorts the plan's reads. With `damaged`, one flag for each of them after that, a chunk that fails its check
 * is flagged and the rest go on. `progress` may be NULL too. GPU copies have ended when it returns.
 */
s3ckpt_status fetch_chunks(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, bool *damaged,
                           struct fetch_progress *progress, const struct call *call);

/* Fills the plan's state, after what is queued on the stream. */
s3ckpt_status fetch_state(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, void *stream,
                          const struct call *call);

#endif
