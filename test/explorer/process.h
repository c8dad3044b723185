/* One simulated process: a rank, a pruner or a command. Its threads share a clock and a fate. */
#ifndef EXPLORER_PROCESS_H
#define EXPLORER_PROCESS_H

#include "s3ckpt.h"

enum errand { ERRAND_OTHER, ERRAND_PRUNE, ERRAND_REMOVE };

/* What the process has been asked to do. Each write carries a copy, by which the model judges it. */
struct intent {
    enum errand errand;
    s3ckpt_policy policy; /* of a prune; `keep` is 0 for a trainer that deletes only what it replaced */
    char name[32];        /* what is to be removed */
    double since;         /* the call that deletes began no earlier than this */
};

struct process {
    char name[16];
    double clock_error; /* how far its wall clock runs ahead, in seconds */
    double frozen_until;
    bool interrupted; /* it has had SIGTERM */
    /* A dead process unwinds so that its memory is freed, but nothing that it does reaches the store. */
    bool dead;
    int faults; /* that have struck it so far */
    struct intent intent;
};

#endif
