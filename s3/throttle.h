/* A throttle limits a client's requests in flight, its bandwidth and its rate of writes. */
#ifndef S3_THROTTLE_H
#define S3_THROTTLE_H

#include "base/call.h"

/* A zeroed throttle limits nothing. */
struct throttle {
    /* Set these before use. Zero means no limit. */
    double bytes_per_second;
    double write_interval; /* Writes begin at least this many seconds apart. */

    pthread_mutex_t lock; /* It guards the members below. */
    pthread_cond_t vacancy;
    unsigned in_flight;
    double limit;   /* It bounds in_flight, and is 0 until the store first asks to slow down. */
    unsigned round; /* It counts cuts of the limit, so that a burst of refusals makes one cut. */
    double last_entry;
    double paid_until; /* The bytes admitted so far use up the cap until this time. */
    double next_write; /* The next write may begin at this time. */
};

enum pressure { PRESSURE_UNKNOWN, PRESSURE_ACCEPTED, PRESSURE_REFUSED };

/* Waits for a place among the requests in flight. On success, pass *round to throttle_leave. */
s3ckpt_status throttle_enter(struct throttle *throttle, unsigned *round, const struct call *call);
void throttle_leave(struct throttle *throttle, unsigned round, enum pressure pressure);

/* Returns how many of `bytes` to move at once, so that connections take short turns under a cap. */
size_t throttle_portion(const struct throttle *throttle, size_t bytes);
/* Sleeps until `bytes` more are within the cap. */
s3ckpt_status throttle_pace(struct throttle *throttle, size_t bytes, const struct call *call);

/* Waits until one more write is within the limit on their rate. */
s3ckpt_status throttle_write(struct throttle *throttle, bool bulk, const struct call *call);

#endif
