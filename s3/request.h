/* One S3 operation: signed anew for each attempt, and retried until it succeeds or cannot. */
#ifndef S3_REQUEST_H
#define S3_REQUEST_H

#include "s3/client.h"
#include "s3/retry.h"

/* How long a best-effort cleanup may take. */
#define CLEANUP_SECONDS 3.0

struct request {
    /* Set by the operation. */
    struct s3_client *client;
    const struct call *call;
    const char *operation;  /* such as "UploadPart" */
    const char *permission; /* that it needs */
    const char *method;
    const char *key;    /* NULL for the bucket */
    const char *prefix; /* names the subject in messages where there is no key */
    uint32_t part;
    struct fields query, headers;
    const struct s3_body *body;
    bool bulk;       /* subject to the limit on requests in flight */
    bool slow_reply; /* the store may think for long before it answers */
    size_t limit;    /* on the reply's body; default 64 KiB */

    /* Each is optional. The first runs before every attempt, the second gets the request as its `user`. */
    void (*prepare)(struct request *request);
    http_receiver *receive;
    /* Judges a 2xx reply that arrived whole, or that `receive` stopped. It may call request_garbled. */
    enum fault (*accept)(struct request *request);
    void *user;

    /* Set by those three. */
    bool progressed;            /* this attempt brought the operation forward, so the retries start afresh */
    s3ckpt_status final_status; /* ends the operation as it is, with the call's error already set */

    /* Of the last attempt. */
    struct http_reply reply;
    struct error_reply error_reply;
    enum fault fault;
    const char *flaw;

    unsigned attempts;
    bool in_doubt; /* an attempt whose result was not seen may have taken effect */
};

/* Free the request afterwards, whatever the result. It may be run again. */
s3ckpt_status request_run(struct request *request);
void request_free(struct request *request);

/* The key or prefix, for messages. */
const char *request_subject(const struct request *request);
/* FAULT_GARBLED with this reason, or FAULT_NONE if it is NULL. */
enum fault request_malformed(struct request *request, const char *flaw);
/* Whether the last run failed with one of these space-separated S3 codes. */
bool request_failed_with(const struct request *request, const char *codes);
/* Whether the last run failed as it would on a store that lacks something it used. */
bool request_unsupported(const struct request *request);
/* Whether the last run failed in any of the ways in which stores refuse a checksum header. */
bool request_refused_checksum(const struct request *request);

/* Sets the call's error from the last attempt: what failed, where, and what to do. In explain.c. */
s3ckpt_status request_explain(const struct request *request, double seconds);

#endif
