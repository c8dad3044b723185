/*
 * Heartbeats tell a slow rank from a dead one. A rank that is at work renews a note five times per timeout,
 * and a rank that waits for it watches that note through a struct liveness.
 *
 * The note is not renewed while the watchdog finds the rank stalled, and all other work has deadlines of its
 * own, so a heartbeat does not go on for long without progress. Only the coordinator keeps its heartbeat
 * while it waits, so ranks that wait for each other in different calls still time out.
 */
#ifndef RANKS_HEARTBEAT_H
#define RANKS_HEARTBEAT_H

#include "ranks/ranks.h"

struct heartbeat *heartbeat_new(struct ranks *ranks);
/* These accept NULL, which is what a root of one rank has. Starts and stops may be nested. */
void heartbeat_free(struct heartbeat *heartbeat);
void heartbeat_start(struct heartbeat *heartbeat);
void heartbeat_stop(struct heartbeat *heartbeat);

struct liveness_rank {
    bool arrived; /* The caller sets this when it no longer waits for the rank. */
    uint64_t fingerprint;
    double last_sign;
};

struct liveness {
    struct ranks *ranks;
    int first, count;
    struct liveness_rank *watched;
    double next_look;
};

/* Begins to watch `count` ranks from `first`. Call liveness_end whatever happens. */
s3ckpt_status liveness_begin(struct liveness *liveness, struct ranks *ranks, int first, int count,
                             s3ckpt_error *error);
void liveness_end(struct liveness *liveness);
/*
 * Fails with S3CKPT_TIMEOUT, and names the ranks, once any that has not arrived has been silent for too long.
 */
s3ckpt_status liveness_check(struct liveness *liveness, const struct call *call);

#endif
