/*
 * A watchdog notices that a rank has hung. The library's own waits have deadlines, but a callback, a page
 * fault or a file read can block for ever, as on a dead NFS mount. Each thread reports when it enters and
 * leaves such a call. The rank is stalled while some thread is inside one and none has finished any.
 */
#ifndef BASE_WATCHDOG_H
#define BASE_WATCHDOG_H

#include <pthread.h>

#include "base/error.h"

enum watched {
    WATCHED_READ_CALLBACK,
    WATCHED_WRITE_CALLBACK,
    WATCHED_MEMORY,
    WATCHED_FILE,
    WATCHED_PROGRESS_CALLBACK,
    WATCHED_LOG_CALLBACK, /* Finishing one is no progress, since a rank that only polls logs too. */
    WATCHED_PREPARE_CALLBACK,
    WATCHED_CONFIRM_CALLBACK,
    WATCHED_KINDS
};

/* A zeroed watchdog is ready once its timeout is set. */
struct watchdog {
    double timeout_seconds;

    pthread_mutex_t lock; /* The lock guards the members below. */
    int inside[WATCHED_KINDS];
    double last_progress, last_look;
};

/* All of these functions accept a NULL watchdog, which never stalls. */
void watchdog_enter(struct watchdog *watchdog, enum watched kind);
void watchdog_leave(struct watchdog *watchdog, enum watched kind);
bool watchdog_is_inside(struct watchdog *watchdog, enum watched kind);

/*
 * Returns how long the rank has been stalled, or 0. Ask at least once a second: a longer gap is taken for a
 * suspension of the whole process, and does not count.
 */
double watchdog_stalled_seconds(struct watchdog *watchdog);
/* Fails with S3CKPT_TIMEOUT, naming the kind of call, if the rank has been stalled for the timeout. */
s3ckpt_status watchdog_check(struct watchdog *watchdog, s3ckpt_error *error);

#endif
