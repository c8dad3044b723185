/* These functions fill in an s3ckpt_error. Each of them accepts NULL for the error. */
#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include "base/scope.h"
#include "s3ckpt.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, format_at + 1)))

/* Replaces the whole error. If `number` is not 0, it is an errno value, whose text follows the message. */
void error_write(s3ckpt_error *error, s3ckpt_status status, int number, const char *format, ...)
    PRINTF_LIKE(4);
#define error_set(error, status, ...) error_write(error, status, 0, __VA_ARGS__)
#define error_set_system(error, number, ...) error_write(error, S3CKPT_IO_ERROR, number, __VA_ARGS__)

/* These set the error and evaluate to its status, in a form that static analysis can follow. */
#define fail(error, status, ...) (error_set(error, status, __VA_ARGS__), (s3ckpt_status)(status))
#define fail_memory(error) fail(error, S3CKPT_NO_MEMORY, "out of memory")
#define fail_system(error, number, ...) (error_set_system(error, number, __VA_ARGS__), S3CKPT_IO_ERROR)

/* These put text before or after the message, and add no separator. */
void error_prepend(s3ckpt_error *error, const char *format, ...) PRINTF_LIKE(2);
void error_append(s3ckpt_error *error, const char *format, ...) PRINTF_LIKE(2);

/* Copies the error, and returns its status. */
s3ckpt_status error_copy(s3ckpt_error *to, const s3ckpt_error *from);

/* Returns from the function unless the expression is S3CKPT_OK. What needs cleanup must be SCOPED. */
#define TRY(expression)                                                                                      \
    do {                                                                                                     \
        s3ckpt_status tried = (expression);                                                                  \
        if (tried != S3CKPT_OK)                                                                              \
            return tried;                                                                                    \
    } while (0)

#endif
