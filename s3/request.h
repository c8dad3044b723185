/* A request is one S3 operation. It is signed for each attempt, and retried while that may help. */
#ifndef S3_REQUEST_H
#define S3_REQUEST_H

#include "s3/client.h"
#include "s3/retry.h"

struct request {
    /* The caller sets these. */
    struct s3_client *client;
    const struct call *call;
    const char *operation; /* Messages name the operation and the permission that it needs. */
    const char *permission;
    const char *method;
    const char *key;    /* It is NULL for a request on the bucket. */
    const char *prefix; /* Messages name it if there is no key. */
    uint32_t part;
    struct fields query, headers;
    const struct s3_body *body;
    bool bulk;       /* The request is throttled. */
    bool slow_reply; /* The store may take long to begin its answer. */
    bool repeatable; /* This small write does no harm if it lands late or twice. */
    size_t limit;    /* It bounds the reply's body. The default is 64 KiB. */

    /*
     * The hooks are optional. `prepare` runs before each attempt, and `receive` gets the request as its
     * `user`.
     */
    void (*prepare)(struct request *request);
    http_receiver *receive;
    /* `accept` checks a 2xx reply that arrived whole, or that `receive` stopped. */
    enum fault (*accept)(struct request *request);
    void *user;

    /* The hooks set these. */
    bool progressed;            /* The attempt made progress, so the count of failures starts again. */
    s3ckpt_status final_status; /* A failure here ends the request. The hook has set the call's error. */

    /* These describe the last attempt. */
    struct http_reply reply;
    struct error_reply error_reply;
    enum fault fault;
    const char *flaw;

    unsigned attempts;
    bool in_doubt; /* An attempt whose result was not seen may have taken effect. */
};

/* Describes a request on `key`, or on the bucket if that is NULL. */
struct request request_new(struct s3_client *client, const char *operation, const char *permission,
                           const char *method, const char *key, const struct call *call);
/* A request may be run again. Free its reply afterwards, whatever the result. */
s3ckpt_status request_run(struct request *request);
/* Runs a request and frees its reply. The space-separated `harmless` codes count as success. */
s3ckpt_status request_finish(struct request *request, const char *harmless);

/* Returns the key or prefix, for messages. */
const char *request_subject(const struct request *request);
/* Records the flaw and returns FAULT_MALFORMED, or returns FAULT_NONE if `flaw` is NULL. */
enum fault request_malformed(struct request *request, const char *flaw);
/* Returns true if the last run failed with one of these space-separated S3 codes. */
bool request_failed_with(const struct request *request, const char *codes);
/* Returns true if the last run failed as if the store lacked a feature that it used. */
bool request_unsupported(const struct request *request);
/* Returns true if the last run failed in any of the ways in which stores refuse a checksum header. */
bool request_refused_checksum(const struct request *request);

/* Sets the call's error from the last attempt: what failed, where, and what to do. */
s3ckpt_status request_explain(const struct request *request, double seconds);

#endif
