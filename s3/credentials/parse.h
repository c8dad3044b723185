/* These parsers return NULL on success, or a description of the flaw that quotes none of the input. */
#ifndef S3_CREDENTIALS_PARSE_H
#define S3_CREDENTIALS_PARSE_H

#include "s3/sign.h"

/* `token` and `expiry` may be NULL. */
const char *keys_set(struct keys *keys, const char *id, const char *secret, const char *token,
                     const char *expiry);

/* Parses the output of a credential_process, or else a reply of the container or instance metadata. */
const char *parse_json_keys(struct keys *keys, bool from_process, const char *data, size_t size);
const char *parse_sts_keys(struct keys *keys, const char *action, const char *data, size_t size);

/* Splits a command as a POSIX shell does, with no expansion. Each word is appended with its NUL. */
const char *parse_command(struct buffer *words, const char *command);

#endif
