/* The pool keeps libcurl handles, and their connections, alive between requests. */
#ifndef S3_CONNECTION_H
#define S3_CONNECTION_H

#include <curl/curl.h>
#include <pthread.h>

#include "s3/settings.h"
#include "s3/tls.h"

#if LIBCURL_VERSION_NUM < 0x075000
#error "s3ckpt needs libcurl 7.80 or newer, as in Debian 12 and Ubuntu 22.04"
#endif

/* Only one thread uses a connection at a time. */
struct connection {
    CURLM *multi;
    CURL *easy;
    int sockets[4];      /* Unused places hold -1. */
    double lookup_began; /* It is 0 unless libcurl is looking up a name. */
    struct connection *next;
};

/* Set `settings`, and zero the other members. */
struct connections {
    const struct s3_settings *settings;
    struct tls_cache tls;

    pthread_mutex_t lock; /* It guards `idle`. */
    struct connection *idle;
};

/* Returns an idle or new connection with the common options set, or NULL if memory ran out. */
struct connection *connection_take(struct connections *pool);
/* Without `reuse`, the connection is closed, so that the next one looks up the host again. */
void connection_give(struct connections *pool, struct connection *connection, bool reuse);
/* Makes closing the connection reset it, so that the kernel drops what it has yet to send. */
void connection_abort(const struct connection *connection);
/* Counts the bytes that the kernel has taken and the peer has not acknowledged. */
uint64_t connection_backlog(const struct connection *connection);
void connections_close(struct connections *pool);

#endif
