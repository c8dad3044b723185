/*
 * This describes the ranks of one launch, as seen from one of them: who they are, and how to reach them.
 *
 * There are two ways to reach them. A collective is quick, but only the trainer's thread may use it
 * (exchange.h). Notes in the store work from any thread (notes.h), and heartbeats tell a slow rank from a
 * dead one (heartbeat.h).
 *
 * The counters belong to the trainer's thread. The other members change only when the root is opened or
 * relaunched.
 */
#ifndef RANKS_RANKS_H
#define RANKS_RANKS_H

#include "format/keys.h"
#include "store/store.h"

struct ranks {
    int rank, world_size, coordinator;
    char run_id[S3CKPT_RUN_ID_SIZE];
    double timeout_seconds;
    struct group *group; /* This is NULL if the caller gave no collective. */
    struct store *store; /* It holds the notes. */
    struct log *log;
    struct heartbeat *heartbeat; /* This is NULL if there is only one rank. */

    /* Every rank makes the same calls, so these counts name the same save or exchange on all of them. */
    uint32_t saves, exchanges;
};

/* Opens the collective and agrees on a run id, then writes the rank, world size and id to the options. */
s3ckpt_status ranks_join(struct ranks *ranks, s3ckpt_options *options, const struct call *call);
/* Makes notes and heartbeats available. */
s3ckpt_status ranks_start(struct ranks *ranks, struct store *store, struct log *log, s3ckpt_error *error);
/* Takes a new run id, and counts from 0 again. No save may be in flight. */
s3ckpt_status ranks_relaunch(struct ranks *ranks, const char *run_id, s3ckpt_error *error);
void ranks_close(struct ranks *ranks);

static inline bool is_coordinator(const struct ranks *ranks)
{
    return ranks->rank == ranks->coordinator;
}

#endif
