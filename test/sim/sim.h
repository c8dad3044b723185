/*
 * What the simulated libcuda.so.1 and libnccl.so.2 offer beyond the real ones.
 *
 * Device memory faults when the host touches it. Work is queued, and runs in an order drawn from a seed, out
 * of all that CUDA's rules allow: some streams run at once, others only when something waits for them. A
 * broken rule is printed, and counted as a violation.
 *
 * CUDA_SIM_SEED and CUDA_SIM_DEVICES (default 2) are read by cuInit.
 */
#ifndef SIM_SIM_H
#define SIM_SIM_H

#include <stdbool.h>
#include <stdint.h>

#include "device/cuda_calls.h"
#include "group/nccl_calls.h"
#include "test/sim/trainer_calls.h"
#include "test/sim/trainer_types.h"

/* Word i of what the kernel `fill` writes. */
#define FILL_WORD(seed, i) ((uint32_t)(seed) + (uint32_t)(i)*2654435761U)

/* For loops that only make or compare test data, which TSan would slow down manyfold. */
#define BULK_LOOP __attribute__((no_sanitize("thread")))

/* The counts leave out what is done as the trainer. */
struct sim_counts {
    /* Alive now, the trainer's included. */
    int64_t contexts, streams, events, registrations, allocations;
    /* Since sim_reset. */
    uint64_t calls, violations, inits, pins, pinned_bytes, device_allocations;
    uint64_t copies, pageable_copies, bytes_to_host, bytes_to_device, most_queued_bytes;
    bool failed; /* the planned failure has happened */
};

enum sim_fault {
    SIM_FAIL_ONCE,  /* one call fails */
    SIM_FAIL_STICKY /* the context dies: queued work is dropped, and every later call fails */
};

#define SIM_CALLS(X)                                                                                         \
    /* Runs what is queued, forgets faults and counts, and draws a new schedule. */                          \
    X(void, sim_reset, uint64_t seed)                                                                        \
    X(void, sim_count, struct sim_counts *counts)                                                            \
    /* Fails the nth call from now, from 1. A failed call that releases something releases it all the same.  \
     */                                                                                                      \
    X(void, sim_fail, uint64_t nth, enum sim_fault fault)                                                    \
    X(void, sim_refuse_pinning, bool refuse)                                                                 \
    /* While held, as behind a long kernel, work runs only for a call that blocks. */                        \
    X(void, sim_hold, bool hold)                                                                             \
    /* This thread's calls are the trainer's: they are neither counted nor failed. */                        \
    X(void, sim_as_trainer, bool trainer)                                                                    \
    /* A context that is not the primary one, as cuCtxCreate makes. */                                       \
    X(CUcontext, sim_other_context, int device)                                                              \
    /* For the simulated NCCL. `step` is called until it returns true, and may use only the two calls below. \
     */                                                                                                      \
    X(CUresult, sim_enqueue, CUstream stream, bool (*step)(void *user), void *user)                          \
    X(void *, sim_device_bytes, const void *address, size_t size)                                            \
    X(void, sim_violation, const char *rule)

#define SIM_NCCL_CALLS(X)                                                                                    \
    /* Collectives return ncclInProgress, and are queued by a later ncclCommGetAsyncError. */                \
    X(void, sim_nccl_nonblocking, ncclComm_t comm)                                                           \
    /* Every rank's ncclCommGetAsyncError reports this from now on. */                                       \
    X(void, sim_nccl_break, ncclComm_t comm, ncclResult_t result)

#endif
