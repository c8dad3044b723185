/* One HTTP exchange, bounded in size and time. It never follows a redirect. */
#ifndef S3_HTTP_H
#define S3_HTTP_H

#include <sys/uio.h>

#include "base/buffer.h"
#include "s3/connection.h"
#include "s3/throttle.h"

enum http_outcome {
    HTTP_COMPLETE,
    HTTP_UNREACHABLE, /* no connection was made */
    HTTP_BROKEN,
    HTTP_STALLED,
    HTTP_TOO_LONG,
    HTTP_STOPPED,   /* by the receiver */
    HTTP_UNTRUSTED, /* the certificate or the CA bundle is at fault */
    HTTP_BAD_SETTING
};

/* Empty when zeroed. */
struct http_reply {
    enum http_outcome outcome;
    int status;                   /* or 0 */
    struct buffer headers;        /* names and values, each with its NUL */
    struct buffer body;           /* unless the receiver took it */
    int64_t sent_ms, answered_ms; /* by this machine's clock */
    double longest_silence;
    double wait_seconds; /* from the start of the request, on an open connection, to its status */
    bool timed_out;
    bool no_server; /* the host is unknown, or its port refused the connection or does not speak TLS */
    bool resent;    /* libcurl found its connection dead, and may have delivered the request twice */
    char problem[CURL_ERROR_SIZE];
};

/* Takes a piece of a 2xx reply's body. False ends the exchange. */
typedef bool http_receiver(void *user, const struct http_reply *reply, const char *data, size_t size);

struct http_request {
    const char *method, *url;
    const char *headers; /* lines, each ending in "\n"; or NULL */
    const struct iovec *spans;
    size_t span_count;
    bool expect_continue; /* send the body only after "100 Continue" */
    bool direct;          /* use no proxy */

    size_t limit; /* on the body of a 2xx reply, unless there is a receiver */
    http_receiver *receive;
    void *user;

    double stall_seconds;
    double total_seconds;      /* or 0 */
    struct throttle *throttle; /* or NULL */
};

/* Fails only when cancelled or out of memory. Anything else is the outcome, in a reply that it overwrites. */
s3ckpt_status http_send(struct connections *pool, const struct http_request *request,
                        struct http_reply *reply, const struct call *call);
/* NULL if absent. */
const char *http_header(const struct http_reply *reply, const char *name);
bool http_succeeded(const struct http_reply *reply);
void http_reply_free(struct http_reply *reply);

#endif
