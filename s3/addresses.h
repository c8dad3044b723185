/*
 * A pool's connections share the addresses that one of them has looked up. libcurl's own shared cache would
 * give them all the same order, and so send every connection to one address.
 */
#ifndef S3_ADDRESSES_H
#define S3_ADDRESSES_H

#include <pthread.h>
#include <sys/socket.h>

#include "s3/endpoint.h"

/* This is the answer to one lookup, as CURLOPT_RESOLVE takes it: HOST:PORT:ADDRESS,ADDRESS. */
struct address_list {
    char text[HOST_PORT_SIZE + 1024];
    size_t name_size; /* So many bytes come before the first address. */
};

void address_list_begin(struct address_list *list, const char *host_port);
/* An address that does not fit is left out. */
void address_list_add(struct address_list *list, const struct sockaddr *address);
bool address_list_is_empty(const struct address_list *list);

/* It holds the latest answer. A zeroed cache is empty, and any number of threads may share one. */
struct address_cache {
    pthread_mutex_t lock; /* It guards the members below. */
    struct address_list list;
    double expires;
    unsigned sockets;
};

void address_cache_put(struct address_cache *cache, const struct address_list *list);
/* Fills an empty list. Returns false if its host must be looked up. */
bool address_cache_get(struct address_cache *cache, struct address_list *list);
/* Counts a new socket against the answer, which serves only so many. */
void address_cache_count(struct address_cache *cache);

#endif
