/* A search tries the sources of credentials in order. */
#ifndef S3_CREDENTIALS_SOURCE_H
#define S3_CREDENTIALS_SOURCE_H

#include "s3/http.h"
#include "s3/settings.h"

enum credential_source {
    SOURCE_NONE,
    SOURCE_OPTIONS,
    SOURCE_ENVIRONMENT,
    SOURCE_PROFILE, /* This includes web identity. */
    SOURCE_CONTAINER,
    SOURCE_INSTANCE
};

struct sourced_keys {
    struct keys keys;
    enum credential_source source;
    char origin[256]; /* Messages name the source by this text. */
};

/* A source that is not set up returns S3CKPT_NOT_FOUND, and leaves the call's error alone. */
struct key_search {
    const struct s3_settings *settings;
    struct connections *connections;
    const struct call *call;
    int64_t now_ms;
    bool renewing; /* An earlier search has succeeded. */
    struct profiles profiles;
    struct sourced_keys found;
    bool transient; /* A later search may succeed where this one failed. */
};

/*
 * Reads the files again and asks each source in turn. After a first success, `only` names that source, so
 * that a run never changes its identity because a source failed briefly.
 */
s3ckpt_status search_chain(struct key_search *search, enum credential_source only);

/* These sources, and search_role, fill in search->found.keys. */
s3ckpt_status search_process(struct key_search *search, const struct setting *command);
s3ckpt_status search_container(struct key_search *search);
s3ckpt_status search_instance(struct key_search *search);

/* Members that are NULL are left out of the request. */
struct sts_role {
    const char *arn, *session_name, *external_id, *duration;
    const char *token_file; /* If it is NULL, the keys found so far sign the request. */
};

s3ckpt_status search_role(struct key_search *search, const struct sts_role *role);

/* These append the address of a metadata source to `url`, and make no request. */
s3ckpt_status container_url(const struct s3_settings *settings, struct buffer *url, s3ckpt_error *error);
s3ckpt_status instance_url(const struct key_search *search, struct buffer *url);

/* The sources share the functions below. */

/*
 * Sends a request until it works, at most `attempts` times, or `transient_attempts` while the failures are
 * quick and transient. The outcome is in `reply`.
 */
s3ckpt_status search_send(struct key_search *search, const struct http_request *request, int attempts,
                          int transient_attempts, struct http_reply *reply);
/* Fails with what `service` replied. `secret`, which may be NULL, is kept out of the message. */
s3ckpt_status search_refused(struct key_search *search, const char *service, const struct http_reply *reply,
                             const char *secret, const char *remedy);
/* Fails because a parser found this flaw in what `service` gave, or succeeds if it is NULL. */
s3ckpt_status search_parsed(struct key_search *search, const char *service, const char *flaw);
/* Reads a token file, without the whitespace that ends it. */
s3ckpt_status search_read_token(struct key_search *search, const char *path, struct buffer *token);

#endif
