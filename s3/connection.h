/* libcurl handles with their connections, kept alive between requests. */
#ifndef S3_CONNECTION_H
#define S3_CONNECTION_H

#include <curl/curl.h>
#include <pthread.h>

#include "base/error.h"

#if LIBCURL_VERSION_NUM < 0x075000
#error "s3ckpt needs libcurl 7.80 or newer, as in Debian 12 and Ubuntu 22.04"
#endif

/* One thread uses it at a time. */
struct connection {
    CURLM *multi;
    CURL *easy;
    int sockets[4];      /* open ones, or -1 */
    double lookup_began; /* by clock_now, while libcurl looks up a name; otherwise 0 */
    struct connection *next;
};

/* Empty when zeroed. The strings are borrowed, and may be NULL. */
struct connections {
    const char *ca_bundle, *http_proxy, *https_proxy, *no_proxy;

    pthread_mutex_t lock; /* guards the rest */
    struct connection *idle;
};

/* An idle one or a new one, with the options that all requests share. NULL without memory. */
struct connection *connection_take(struct connections *pool);
/* Without `reuse` it is closed, and its successor looks the host up afresh. */
void connection_give(struct connections *pool, struct connection *connection, bool reuse);
/* Bytes that the kernel has taken and the peer has not acknowledged. */
uint64_t connection_backlog(const struct connection *connection);
void connections_close(struct connections *pool);

#endif
