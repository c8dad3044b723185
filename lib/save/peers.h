/*
 * The ranks of one save meet in the store. Each posts its receipt or its failure as a note. The coordinator
 * lists those notes, and it alone posts the outcome, which is the only note that the others poll.
 */
#ifndef SAVE_PEERS_H
#define SAVE_PEERS_H

#include "commit/commit.h"
#include "ranks/heartbeat.h"

/* Set the first three members and zero the rest. Call peers_end whatever happens. */
struct peers {
    struct ranks *ranks;
    struct commit *commit;
    uint32_t round; /* The ranks have made this many saves before. */
    bool settled;   /* The outcome is known, so the others need not be told of a failure. */
    /* Only the coordinator uses these. */
    struct liveness liveness;
    struct receipt *receipts;
    int missing;
};

s3ckpt_status peers_begin(struct peers *peers, s3ckpt_error *error);
void peers_end(struct peers *peers);

/*
 * The coordinator tells the others which bases it has chosen. A rank that does not hear it in time has
 * none, and writes its part whole.
 */
s3ckpt_status peers_share_base_choice(struct peers *peers, const struct call *call);
/* Fails if the save has failed on another rank. Call it now and then during the upload. */
s3ckpt_status peers_poll(struct peers *peers, const struct call *call);
/* Commits the save, or waits for the coordinator to do so. Call it once this rank's index is stored. */
s3ckpt_status peers_commit(struct peers *peers, const struct receipt *receipt, const struct call *call);
/* Tells the other ranks that the save has failed, unless they already know its outcome. */
void peers_fail(struct peers *peers, const s3ckpt_error *failure);

#endif
