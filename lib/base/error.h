/* Filling in an s3ckpt_error. Every function takes NULL for the error. */
#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include "s3ckpt.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, format_at + 1)))

void error_set(s3ckpt_error *error, s3ckpt_status status, const char *format, ...) PRINTF_LIKE(3);
void error_set_system(s3ckpt_error *error, int number, const char *format, ...) PRINTF_LIKE(3);

/* These clear the details, set the message and evaluate to the status, where static analysis can see it. */
#define fail(error, status, ...) (error_set(error, status, __VA_ARGS__), (s3ckpt_status)(status))
#define fail_memory(error) fail(error, S3CKPT_NO_MEMORY, "out of memory")
/* Appends ": " and the text of the errno value. */
#define fail_system(error, number, ...) (error_set_system(error, number, __VA_ARGS__), S3CKPT_IO_ERROR)

/* Put text before or after the message, as it is. */
void error_prepend(s3ckpt_error *error, const char *format, ...) PRINTF_LIKE(2);
void error_append(s3ckpt_error *error, const char *format, ...) PRINTF_LIKE(2);

/* Returns from->status. */
s3ckpt_status error_copy(s3ckpt_error *to, const s3ckpt_error *from);

/* Returns from the function unless the expression is S3CKPT_OK. For code with nothing to clean up. */
#define TRY(expression)                                                                                      \
    do {                                                                                                     \
        s3ckpt_status tried = (expression);                                                                  \
        if (tried != S3CKPT_OK)                                                                              \
            return tried;                                                                                    \
    } while (0)

#endif
