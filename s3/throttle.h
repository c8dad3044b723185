/* How hard a client may press: requests in flight, bytes a second, and how long a part may stay silent. */
#ifndef S3_THROTTLE_H
#define S3_THROTTLE_H

#include "base/call.h"

/* Unlimited when zeroed. */
struct throttle {
    double bytes_per_second; /* or 0; fixed before use */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t vacancy;
    unsigned in_flight;
    double limit;   /* on in_flight; 0 until the store first pushes back */
    unsigned round; /* counts cuts of the limit, so that one burst of refusals makes one cut */
    double last_entry;
    double paid_until;      /* when the bytes let through so far will have had their time */
    double typical_silence; /* a fading maximum over parts that succeeded */
    unsigned silences;
};

enum pressure { PRESSURE_UNKNOWN, PRESSURE_ACCEPTED, PRESSURE_REFUSED };

/* Waits for a place among the requests in flight. On success, pass *round to throttle_leave. */
s3ckpt_status throttle_enter(struct throttle *throttle, unsigned *round, const struct call *call);
void throttle_leave(struct throttle *throttle, unsigned round, enum pressure pressure);

/* How many of `bytes` to move in one go, so that connections take short turns under a cap. */
size_t throttle_portion(const struct throttle *throttle, size_t bytes);
/* Sleeps until `bytes` more are within the cap. */
s3ckpt_status throttle_pace(struct throttle *throttle, size_t bytes, const struct call *call);

/* Records the longest silence within a part that succeeded. */
void throttle_note_silence(struct throttle *throttle, double seconds);
/* The silence that marks a part as a straggler, going by the others; at most `most`. */
double throttle_straggler_seconds(struct throttle *throttle, double most);

#endif
