/* These parsers return NULL on success, or a description of the flaw that quotes none of the input. */
#ifndef S3_CREDENTIALS_PARSE_H
#define S3_CREDENTIALS_PARSE_H

#include "s3/sign.h"

/* `token` and `expiry` may be NULL. */
const char *keys_set(struct keys *keys, const char *id, const char *secret, const char *token,
                     const char *expiry);

const char *parse_process_keys(struct keys *keys, const char *data, size_t size);
/* Parses a reply of the container endpoint or of instance metadata. */
const char *parse_metadata_keys(struct keys *keys, const char *data, size_t size);
const char *parse_sts_keys(struct keys *keys, const char *action, const char *data, size_t size);

/* Splits a command as a POSIX shell does, with no expansion. Each word is appended with its NUL. */
const char *parse_command(struct buffer *words, const char *command);

#endif
