/* The simulated driver's state. One lock guards all of it, and every entry point holds that lock. */
#ifndef SIM_INTERNAL_H
#define SIM_INTERNAL_H

#include <pthread.h>

#include "test/sim/exports.h"

enum { SIM_DEVICES = 8, SIM_MAX_PITCH = 1 << 21 };

struct CUctx_st {
    int device;
    CUstream legacy;
    CUstream gathering; /* It waits for all the others, on behalf of an event of the whole context. */
};

struct simulator {
    struct sim_counts counts;
    uint64_t queued_bytes;
    bool held, hung, dead, refuse_pinning, pinning_held;
    CUresult sticky_result, foreign_result;
};
extern struct simulator sim;
extern pthread_mutex_t sim_lock;

enum call_kind {
    ANY_TIME,   /* needs only cuInit */
    IN_CONTEXT, /* needs a current context */
    RELEASING,  /* takes effect even when it fails */
};

CUresult call_begin(enum call_kind kind);
/* Lets the streams advance, and unlocks. Returns `result`, unless a RELEASING call is to fail. */
CUresult call_end(CUresult result);
/* The body of an entry point: `work` is evaluated under the lock, unless the call fails beforehand. */
#define ENTRY(kind, work)                                                                                    \
    CUresult refused = call_begin(kind);                                                                     \
    return call_end(refused != CUDA_SUCCESS ? refused : (CUresult)(work))

/* Runs a statement under the lock, for the simulator's own calls. */
#define UNDER_LOCK(statement)                                                                                \
    do {                                                                                                     \
        pthread_mutex_lock(&sim_lock);                                                                       \
        statement;                                                                                           \
        pthread_mutex_unlock(&sim_lock);                                                                     \
    } while (0)

/* Lets go of the lock for a moment, while blocked on another thread or process. */
void call_yield(void);
bool call_is_trainers(void);
bool thread_is_relaxed(void);
CUcontext context_current(void);
uint64_t draw(uint64_t below);
void *allocate(size_t size);
/* Counts a violation, and returns `result`. */
CUresult violate(CUresult result, const char *rule);

/* A queued piece of work. It begins a larger allocation, which is freed once it has run. */
struct work {
    struct work *next;
    bool (*step)(struct work *); /* false: try again later */
    CUstream awaited;            /* if set, the work starts once this stream has finished `awaited_count` */
    uint64_t awaited_count;
    double not_before, seconds; /* by the stream's clock */
    size_t size;                /* of the whole allocation, if the work may be part of a graph */
    uint64_t bytes;             /* of a copy over the link, by the library */
    const void *touches[2];
};

/* Maps the default streams' handles to the current context's. NULL after a violation. */
CUstream stream_resolve(CUstream handle);
CUresult stream_add(CUstream stream, struct work *work);
void stream_finish(CUstream stream);
void streams_advance(void);
void streams_finish(void);
void streams_reschedule(void);
bool streams_touch(const void *start, size_t size);
/* Fails a call that is unsafe during a graph capture, and spoils the capture, unless the thread is relaxed.
 */
CUresult streams_check_capture(void);

/* Whether `size` bytes of host memory are pinned. Partly pinned memory is a violation. */
CUresult memory_pinned(const void *data, size_t size, bool *pinned);

#endif
