#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/size.h"

void log_write(struct log *log, s3ckpt_log_level level, struct buffer *warnings, const char *format, ...)
{
    bool listening = log && log->message;
    if (!listening && !warnings)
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
    if (warnings && warnings->size < 64 * KIB)
        buffer_print(warnings, "%s\n", line);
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
