#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_write(s3ckpt_error *error, s3ckpt_status status, int number, const char *format, ...)
{
    if (!error)
        return;
    /* The message is built in a copy, because the arguments may point into the error itself. */
    s3ckpt_error fresh = {.status = status, .rank = -1, .system_error = number};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    char text[128];
    if (number)
        error_append(&fresh, ": %s", strerror_r(number, text, sizeof text));
    *error = fresh;
}

void error_prepend(s3ckpt_error *error, const char *format, ...)
{
    if (!error)
        return;
    char rest[sizeof error->message], front[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(front, sizeof front, format, arguments);
    va_end(arguments);
    memcpy(rest, error->message, sizeof rest);
    memcpy(error->message, front, strlen(front) + 1);
    error_append(error, "%s", rest);
}

void error_append(s3ckpt_error *error, const char *format, ...)
{
    if (!error)
        return;
    size_t used = strnlen(error->message, sizeof error->message - 1);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}

s3ckpt_status error_copy(s3ckpt_error *to, const s3ckpt_error *from)
{
    if (to && to != from)
        *to = *from;
    return from->status;
}

const char *s3ckpt_status_name(s3ckpt_status status)
{
    static const char *const names[] = {
        "ok", "invalid", "not found", "exists",    "mismatch", "damaged",   "too new", "denied",
        "io", "device",  "timeout",   "cancelled", "unknown",  "no memory", "pruned",  "in progress"};
    return (unsigned)status < sizeof names / sizeof *names ? names[status] : "unrecognised";
}
