/* Messages for the caller's log callback. The library never prints. */
#ifndef BASE_LOG_H
#define BASE_LOG_H

#include <pthread.h>

#include "base/buffer.h"
#include "base/watchdog.h"

/* Silent when zeroed. The lock keeps the caller's callbacks to one at a time. */
struct log {
    pthread_mutex_t lock;
    void *user;
    void (*message)(void *user, s3ckpt_log_level level, const char *message);
    void (*progress)(void *user, uint64_t done, uint64_t total);
    struct watchdog *watchdog;
};

/* `log` may be NULL. */
void log_print(struct log *log, s3ckpt_log_level level, const char *format, ...) PRINTF_LIKE(3);
/* Logs a warning and adds it as a line to `warnings`, until that holds 64 KiB. */
void log_warn(struct log *log, struct buffer *warnings, const char *format, ...) PRINTF_LIKE(3);
/* Adds to *done under the log's lock, so that the callback sees it only rise. */
void log_progress(struct log *log, uint64_t *done, uint64_t more, uint64_t total);

#endif
