/* An HTTP exchange is bounded in size and time, and never follows a redirect. */
#ifndef S3_HTTP_H
#define S3_HTTP_H

#include <sys/uio.h>

#include "base/buffer.h"
#include "s3/connection.h"
#include "s3/meter.h"
#include "s3/throttle.h"

enum http_outcome {
    HTTP_COMPLETE,
    HTTP_UNREACHABLE, /* No connection was made. */
    HTTP_BROKEN,
    HTTP_STALLED,
    HTTP_STRAGGLING, /* It was dropped for being much slower than its peers. */
    HTTP_TOO_LONG,
    HTTP_STOPPED,   /* The receiver ended the exchange. */
    HTTP_UNTRUSTED, /* The certificate or the CA bundle is at fault. */
    HTTP_BAD_SETTING
};

/* A zeroed reply is empty. */
struct http_reply {
    enum http_outcome outcome;
    int status;                   /* It is 0 if no status line came. */
    struct buffer headers;        /* Names and values alternate, each ending in a NUL. */
    struct buffer body;           /* It stays empty if a receiver took the body. */
    int64_t sent_ms, answered_ms; /* These are by this machine's clock. */
    uint64_t bytes_moved;         /* This counts both directions. */
    double wait_seconds;          /* This is the time to the status line, without the time to connect. */
    bool timed_out;
    bool no_server; /* The host is unknown, or its port refused the connection or does not speak TLS. */
    bool resent;    /* libcurl found its connection dead, and may have delivered the request twice. */
    char problem[CURL_ERROR_SIZE];
};

/* Takes a piece of a 2xx reply's body, and returns false to end the exchange. */
typedef bool http_receiver(void *user, const char *data, size_t size);

struct http_request {
    const char *method, *url;
    const char *headers; /* Each line ends in "\n". It may be NULL. */
    const struct iovec *spans;
    size_t span_count;
    bool expect_continue; /* The body is sent only after "100 Continue". */
    bool direct;          /* No proxy is used. */

    size_t limit; /* It bounds the body of a 2xx reply that has no receiver. */
    http_receiver *receive;
    void *user;

    double stall_seconds;
    double total_seconds;      /* Zero means no limit. */
    struct throttle *throttle; /* It may be NULL. */
    struct metered *metered;   /* It may be NULL. */
};

/* Overwrites `reply`, which tells the outcome. The call fails only if cancelled or out of memory. */
s3ckpt_status http_send(struct connections *pool, const struct http_request *request,
                        struct http_reply *reply, const struct call *call);
/* Returns NULL if the header is absent. */
const char *http_header(const struct http_reply *reply, const char *name);
bool http_succeeded(const struct http_reply *reply);
void http_reply_free(struct http_reply *reply);

#endif
