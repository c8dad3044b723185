/*
 * How the ranks of one save meet in the store. Each posts its receipt or its failure. The coordinator lists
 * those and alone posts the outcome, which is all that the others poll.
 */
#ifndef COMMIT_PEERS_H
#define COMMIT_PEERS_H

#include "commit/commit.h"
#include "notes/pulse.h"

/* Zero it and set `commit`. End it whatever happens. */
struct peers {
    struct commit *commit;
    bool settled; /* the outcome is known, so a failure needs no telling */
    /* On the coordinator. */
    struct vigil vigil;
    struct receipt *receipts;
    int missing;
};

s3ckpt_status peers_begin(struct peers *peers, s3ckpt_error *error);
void peers_end(struct peers *peers);

/* While this rank is uploading: fails if the save has failed elsewhere. */
s3ckpt_status peers_poll(struct peers *peers, const struct call *call);
/* Once its index is stored: commits, or waits for the coordinator to. */
s3ckpt_status peers_commit(struct peers *peers, const struct receipt *receipt, const struct call *call);
/* Tells the others, unless they know. */
void peers_fail(struct peers *peers, const s3ckpt_error *failure);

#endif
