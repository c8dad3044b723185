#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"

#define MOST_KEPT (64 * KIB)

void log_write(struct log *log, s3ckpt_log_level level, struct buffer *warnings, const char *format, ...)
{
    bool listening = log && log->message;
    bool unheard = !listening && !warnings;
    if (unheard && !(log && log->unheard && level == S3CKPT_LOG_WARNING))
        return;
    char line[4608];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (listening) {
        pthread_mutex_lock(&log->lock);
        watchdog_enter(log->watchdog, WATCHED_LOG_CALLBACK);
        log->message(log->user, level, line);
        watchdog_leave(log->watchdog, WATCHED_LOG_CALLBACK);
        pthread_mutex_unlock(&log->lock);
    }
    if (warnings && warnings->size < MOST_KEPT)
        buffer_print(warnings, "%s\n", line);
    if (unheard) {
        LOCKED(&log->unheard_lock);
        if (log->unheard->size < MOST_KEPT)
            buffer_append(log->unheard, line, strlen(line) + 1);
    }
}

bool log_take_unheard(struct log *log, char *text, size_t size)
{
    LOCKED(&log->unheard_lock);
    struct buffer *unheard = log->unheard;
    if (!unheard->size)
        return false;
    size_t taken = strlen(unheard->data) + 1;
    snprintf(text, size, "%s", unheard->data);
    memmove(unheard->data, unheard->data + taken, unheard->size - taken);
    buffer_truncate(unheard, unheard->size - taken);
    return true;
}

void log_progress(struct log *log, uint64_t *done, uint64_t more, uint64_t total)
{
    LOCKED(&log->lock);
    *done += more;
    watchdog_enter(log->watchdog, WATCHED_PROGRESS_CALLBACK);
    if (log->progress)
        log->progress(log->user, *done, total);
    watchdog_leave(log->watchdog, WATCHED_PROGRESS_CALLBACK);
}
