/* What every blocking operation is given: when to give up, where to count, and where to report. */
#ifndef BASE_CALL_H
#define BASE_CALL_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/watchdog.h"

/* The longest that a wait may go without looking at its cancel. */
#define CANCEL_POLL_SECONDS 0.05

/* Never fires when zeroed. Only `requested` may change once other threads see it. */
struct cancel {
    atomic_bool requested;
    double deadline; /* by clock_now, or 0 */
    struct cancel *parent;
    struct watchdog *watchdog; /* If set, it fires once the rank has hung. */
    /* Asked only on the thread `owner`. */
    bool (*interrupted)(void *user);
    void *user;
    pthread_t owner;
};

struct traffic {
    atomic_uint_least64_t requests, retries;
    atomic_uint_least64_t body_bytes; /* handed to the network, by ended and running requests alike */
};

/* Each member may be NULL. */
struct call {
    struct cancel *cancel;
    struct traffic *traffic;
    s3ckpt_error *error;
};

/* How long a failed or cancelled operation may go on, in order to tidy up or to tell others. */
#define TIDY_UP_SECONDS 10.0

/* A call with a deadline and an error of its own. It lasts until the end of the block, and takes NULLs. */
#define BRIEF_CALL(seconds, parent_cancel, counted_in)                                                       \
    (&(const struct call){&(struct cancel){.deadline = clock_now() + (seconds), .parent = (parent_cancel)},  \
                          counted_in, &(s3ckpt_error){0}})

/* Adds the requests and retries of `from` to `to`, which may be NULL. */
void traffic_add(struct traffic *to, const struct traffic *from);

void cancel_request(struct cancel *cancel);
/* S3CKPT_OK, S3CKPT_CANCELLED or S3CKPT_TIMEOUT. It may run the caller's callback, so hold no lock. */
s3ckpt_status cancel_check(struct cancel *cancel, s3ckpt_error *error);
s3ckpt_status cancel_sleep(struct cancel *cancel, double seconds, s3ckpt_error *error);
/* One bounded wait on the condition, then cancel_check with the lock let go. Call it in a loop. */
s3ckpt_status cancel_wait(struct cancel *cancel, pthread_cond_t *condition, pthread_mutex_t *lock,
                          s3ckpt_error *error);

#endif
