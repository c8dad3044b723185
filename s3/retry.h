/* These pure functions classify a failed attempt, and decide when to try again. */
#ifndef S3_RETRY_H
#define S3_RETRY_H

#include "s3/http.h"

enum fault {
    FAULT_NONE,
    FAULT_FINAL,       /* No retry can cure it. */
    FAULT_TRANSIENT,   /* It is retried for as long as an outage may last. */
    FAULT_SLOW_DOWN,   /* It is retried likewise, with fewer requests at once. */
    FAULT_MALFORMED,   /* A malformed reply is retried a few times. */
    FAULT_CHECKSUM,    /* Bytes that changed on the way are retried a few times. */
    FAULT_CREDENTIALS, /* It is retried if the source has newer keys. */
    FAULT_CORRECTED    /* The client has corrected its request or dropped a straggler, and retries at once. */
};

/* Classifies an exchange that did not end in a good 2xx reply. `code` is S3's error code, or empty. */
enum fault fault_of(enum http_outcome outcome, int status, const char *code);

/* This counts one request's failures since it last made progress. It starts zeroed. */
struct retries {
    double since; /* The first of them happened then. */
    unsigned failures, malformed, corrections;
};

struct retry_inputs {
    double now;         /* This failure happened then. */
    double window;      /* Retries go on for this many seconds. */
    double retry_after; /* The store asked for this wait, or it is 0. */
    double jitter;      /* It is random, in [0, 1). */
};

/* Counts the failure, and returns the seconds to wait, or a negative number to give up. */
double retry_delay(struct retries *retries, enum fault fault, const struct retry_inputs *terms);

#endif
