/* A throttle limits a client's requests in flight and its bandwidth, and detects straggling parts. */
#ifndef S3_THROTTLE_H
#define S3_THROTTLE_H

#include "base/call.h"

/* A zeroed throttle limits nothing. */
struct throttle {
    double bytes_per_second; /* Set it before use. Zero means no cap. */

    pthread_mutex_t lock; /* It guards the members below. */
    pthread_cond_t vacancy;
    unsigned in_flight;
    double limit;   /* It bounds in_flight, and is 0 until the store first asks to slow down. */
    unsigned round; /* It counts cuts of the limit, so that a burst of refusals makes one cut. */
    double last_entry;
    double paid_until;      /* The bytes admitted so far use up the cap until this time. */
    double typical_silence; /* This is a decaying maximum over the parts that succeeded. */
    unsigned silences;
};

enum pressure { PRESSURE_UNKNOWN, PRESSURE_ACCEPTED, PRESSURE_REFUSED };

/* Waits for a place among the requests in flight. On success, pass *round to throttle_leave. */
s3ckpt_status throttle_enter(struct throttle *throttle, unsigned *round, const struct call *call);
void throttle_leave(struct throttle *throttle, unsigned round, enum pressure pressure);

/* Returns how many of `bytes` to move at once, so that connections take short turns under a cap. */
size_t throttle_portion(const struct throttle *throttle, size_t bytes);
/* Sleeps until `bytes` more are within the cap. */
s3ckpt_status throttle_pace(struct throttle *throttle, size_t bytes, const struct call *call);

/* Records the longest silence within a part that succeeded. */
void throttle_note_silence(struct throttle *throttle, double seconds);
/* Returns the silence, at most `most`, after which a part counts as a straggler. */
double throttle_straggler_seconds(struct throttle *throttle, double most);

#endif
