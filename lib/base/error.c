#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void set(s3ckpt_error *error, s3ckpt_status status, const char *format, va_list arguments)
{
    /* The arguments may point into the error itself. */
    s3ckpt_error fresh = {.status = status, .rank = -1};
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    *error = fresh;
}

void error_set(s3ckpt_error *error, s3ckpt_status status, const char *format, ...)
{
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    set(error, status, format, arguments);
    va_end(arguments);
}

void error_set_system(s3ckpt_error *error, int number, const char *format, ...)
{
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    set(error, S3CKPT_IO_ERROR, format, arguments);
    va_end(arguments);
    char text[128];
    error_append(error, ": %s", strerror_r(number, text, sizeof text));
    error->system_error = number;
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
