/* Runs a function as several ranks, each a forked process with a GPU and a way to reach the others. */
#ifndef SUPPORT_GPU_RANKS_H
#define SUPPORT_GPU_RANKS_H

#include "s3ckpt.h"
#include "test/support/gpu.h"

enum transport { OVER_NCCL, OVER_CALLBACKS, OVER_BROADCAST_ONLY };

struct rank {
    int rank, count;
    /* Ready for s3ckpt_open, with either nccl_comm or collective. */
    s3ckpt_options options;
    /* Zeroed, and shared by all ranks. */
    _Atomic uint64_t *tally;
};

/*
 * True if every rank returned or exited with 0, in time and within the driver's rules. The calling process
 * must not have initialised the driver. The ranks take the GPUs in turn.
 */
bool run_ranks(int count, enum transport transport, void (*body)(struct rank *rank));
/* Waits for every rank, without the driver or NCCL. */
void ranks_meet(void);
/* The number of GPUs that ranks would find, or 0 without NCCL. It leaves this process uninitialised. */
int ranks_count_gpus(void);

#endif
