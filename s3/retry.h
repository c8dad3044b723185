/* What a failed attempt means, and whether and when to try again. All pure. */
#ifndef S3_RETRY_H
#define S3_RETRY_H

#include "s3/http.h"

enum fault {
    FAULT_NONE,
    FAULT_FINAL,       /* no retry can cure it */
    FAULT_TRANSIENT,   /* retried for as long as an outage may last */
    FAULT_SLOW_DOWN,   /* the same, with fewer requests at once */
    FAULT_MALFORMED,   /* the reply is malformed; retried a few times */
    FAULT_CHECKSUM,    /* the bytes changed on the way; retried a few times */
    FAULT_CREDENTIALS, /* retried if the source has newer ones */
    FAULT_CORRECTED    /* the client has learnt what was wrong, and retries at once */
};

/* For an exchange that did not end in a good 2xx reply. `code` is S3's, or empty. */
enum fault fault_of(enum http_outcome outcome, int status, const char *code);

/* One request's failures since it last made progress. Fresh when zeroed. */
struct retries {
    double since; /* the time of the first */
    unsigned failures, malformed, corrections;
};

struct retry_inputs {
    double now;         /* the time of this failure */
    double window;      /* how long failures may go on */
    double retry_after; /* the store's wish, or 0 */
    double jitter;      /* in [0, 1) */
};

/* Counts the failure, and returns the seconds to wait, or a negative number to give up. */
double retry_delay(struct retries *retries, enum fault fault, const struct retry_inputs *terms);

#endif
