/* Messages go to the caller's log callback. The library never prints. */
#ifndef BASE_LOG_H
#define BASE_LOG_H

#include <pthread.h>

#include "base/buffer.h"
#include "base/watchdog.h"

/* A zeroed log is silent. The lock makes the caller's callbacks run one at a time. */
struct log {
    pthread_mutex_t lock;
    void *user;
    void (*message)(void *user, s3ckpt_log_level level, const char *message);
    void (*progress)(void *user, uint64_t done, uint64_t total);
    struct watchdog *watchdog;
    /* If this is set, warnings that reach neither `message` nor a report wait in it, each ended by a 0. */
    struct buffer *unheard;
    pthread_mutex_t unheard_lock; /* It is apart, since a progress callback may hang with the other. */
};

/* Logs a line, and appends it to `warnings` until that holds 64 KiB. Either pointer may be NULL. */
void log_write(struct log *log, s3ckpt_log_level level, struct buffer *warnings, const char *format, ...)
    PRINTF_LIKE(4);
#define log_print(log, level, ...) log_write(log, level, NULL, __VA_ARGS__)
#define log_warn(log, warnings, ...) log_write(log, S3CKPT_LOG_WARNING, warnings, __VA_ARGS__)
/* Moves the oldest unheard warning to `text`, and returns false if there is none. */
bool log_take_unheard(struct log *log, char *text, size_t size);
/* Adds `more` to *done and reports it. The log's lock is held, so the callback sees the count only rise. */
void log_progress(struct log *log, uint64_t *done, uint64_t more, uint64_t total);

#endif
