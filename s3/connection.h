/* The pool keeps libcurl handles, and their connections, alive between requests. */
#ifndef S3_CONNECTION_H
#define S3_CONNECTION_H

#include <curl/curl.h>
#include <pthread.h>

#include "s3/addresses.h"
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
    struct connections *pool;
    struct address_list addresses;
    bool collecting;            /* Every address that libcurl tries is noted and declined. */
    struct curl_slist *resolve; /* This is the value of CURLOPT_RESOLVE. */
    struct connection *next;
};

/* Set `settings`, and zero the other members. */
struct connections {
    const struct s3_settings *settings;
    struct tls_cache tls;
    struct address_cache addresses;

    pthread_mutex_t lock; /* It guards `idle`. */
    struct connection *idle;
};

/* Returns an idle or new connection with the common options set, or NULL if memory ran out. */
struct connection *connection_take(struct connections *pool);
/*
 * Gives the connection the pool's addresses for the URL's host. If there are none, a transfer that needs a
 * new socket only looks them up, and fails. connection_looked_up then returns true, and the transfer must be
 * run again.
 */
void connection_aim(struct connection *connection, const char *url);
bool connection_looked_up(struct connection *connection);
/* Without `reuse`, the connection is closed, so that the next one may go to another address. */
void connection_give(struct connections *pool, struct connection *connection, bool reuse);
/* Makes closing the connection reset it, so that the kernel drops what it has yet to send. */
void connection_abort(const struct connection *connection);
/* Counts the bytes that the kernel has taken and the peer has not acknowledged. */
uint64_t connection_backlog(const struct connection *connection);
void connections_close(struct connections *pool);

#endif
