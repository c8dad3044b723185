/*
 * These functions carry out a read plan. Neighbouring chunks come in one ranged request, and are decoded,
 * checked and placed as they arrive.
 */
#ifndef RESTORE_FETCH_H
#define RESTORE_FETCH_H

#include "restore/plan.h"

struct fetch_progress {
    uint64_t done, total;
};

/*
 * Sorts the plan's reads and fetches them. GPU copies have ended when it returns.
 *
 * If `damaged` is not NULL, it has a number for each read in the sorted order. A chunk that fails its check
 * then sets that to the number of its bad layer plus one, and the rest go on. `progress` may be NULL too.
 */
s3ckpt_status fetch_chunks(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, uint8_t *damaged,
                           struct fetch_progress *progress, const struct call *call);
/* Does the same, but from the store even where the checkpoint has a mirror. */
s3ckpt_status fetch_stored(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, uint8_t *damaged,
                           struct fetch_progress *progress, const struct call *call);

/* Fills the plan's state. Copies to a GPU follow the work that is queued on the stream. */
s3ckpt_status fetch_state(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, void *stream,
                          const struct call *call);

#endif
