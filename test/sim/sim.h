/*
 * What the simulated libcuda.so.1 and libnccl.so.2 offer beyond the real ones.
 *
 * Device memory faults when the host touches it. Work is queued, and runs in an order drawn from a seed, out
 * of all that CUDA's rules allow: some streams run at once, others only when something waits for them. A
 * broken rule is printed, and counted as a violation.
 *
 * Time is counted, and never spent. Each stream has a clock, which its work moves on by the costs below, and
 * which a wait moves up to its event's. Streams do not compete for the link, and the host takes no time.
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

/* These are published figures for an H100 on PCIe Gen5, and no measurements of ours. */
#define SIM_PINNED_BYTES_PER_SECOND 53e9
#define SIM_PAGEABLE_BYTES_PER_SECOND 15e9
#define SIM_DEVICE_BYTES_PER_SECOND 1.3e12
#define SIM_SECONDS_PER_COPY 3.3e-6
#define SIM_SECONDS_PER_ROW 2.6e-9
#define SIM_PIN_SECONDS_PER_BYTE (0.1 / (1 << 30))
/* A call that adds work to a stream with this much queued blocks until there is room. */
#define SIM_QUEUE_LIMIT 1024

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
    uint64_t operations, full_queue_waits; /* Operations are copies, events and waits. */
    uint64_t rows, bytes_within_device;
    uint64_t misaligned_bytes; /* These were in copies with a side that is not aligned to 256 bytes. */
    double pin_seconds, main_thread_pin_seconds;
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
    /* A dead context answers with this, until sim_reset. The default is CUDA_ERROR_ILLEGAL_ADDRESS. */      \
    X(void, sim_sticky_result, CUresult result)                                                              \
    /* Asking about memory that the driver does not know gives this. The default is success. */              \
    X(void, sim_foreign_result, CUresult result)                                                             \
    /* Host memory, such as a CPU tensor's, counts as managed. It replaces adoptions that it overlaps. */    \
    X(void, sim_adopt, void *data, size_t size, int device)                                                  \
    X(void, sim_disown, void *data)                                                                          \
    /* The stream's clock once its queued work has run. */                                                   \
    X(double, sim_stream_seconds, CUstream stream)                                                           \
    /* While held, a call that pins memory does not return. */                                               \
    X(void, sim_hold_pinning, bool hold)                                                                     \
    /* While hung, as in a kernel that never ends, nothing runs, and a call that waits for the GPU blocks.   \
     */                                                                                                      \
    X(void, sim_hang, bool hang)                                                                             \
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
