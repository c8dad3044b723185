/* Every blocking operation takes a call, which says when to give up and where to count and report. */
#ifndef BASE_CALL_H
#define BASE_CALL_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/watchdog.h"

/* Every wait checks for cancellation at least this often. */
#define CANCEL_POLL_SECONDS 0.05

/* A zeroed cancel never fires. Once other threads can see it, only `requested` may change. */
struct cancel {
    atomic_bool requested;
    double deadline; /* The deadline is a time from clock_now, or 0 for none. */
    struct cancel *parent;
    struct watchdog *watchdog; /* If this is set, the cancel fires once the rank has hung. */
    /* The caller's `interrupted` callback is asked only on the thread `owner`. */
    bool (*interrupted)(void *user);
    void *user;
    pthread_t owner;
};

struct traffic {
    atomic_uint_least64_t requests, retries;
    /* Bulk data waited this long for the user's cap, and for the store's limits on requests. */
    atomic_uint_least64_t capped_micros, throttled_micros;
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
/* Returns S3CKPT_OK, S3CKPT_CANCELLED or S3CKPT_TIMEOUT. It may run a callback, so hold no lock. */
s3ckpt_status cancel_check(struct cancel *cancel, s3ckpt_error *error);
s3ckpt_status cancel_sleep(struct cancel *cancel, double seconds, s3ckpt_error *error);
/* Waits briefly on the condition, and then checks the cancel with the lock released. Call it in a loop. */
s3ckpt_status cancel_wait(struct cancel *cancel, pthread_cond_t *condition, pthread_mutex_t *lock,
                          s3ckpt_error *error);

#endif
