/* A store in memory, with a clock that tests set, and a hook before every request. */
#ifndef SUPPORT_SHELF_H
#define SUPPORT_SHELF_H

#include "base/size.h"
#include "root.h"

#define SHELF_URL "s3://shelf/run"
#define MINUTE_MS INT64_C(60000)
#define HOUR_MS (60 * MINUTE_MS)
#define DAY_MS (24 * HOUR_MS)

struct shelved {
    char *key;
    struct buffer content;
    int64_t modified_ms;
};
typedef ARRAY(struct shelved) shelved_list;

/* Tests may read and set the members while no request is under way. */
struct shelf {
    pthread_mutex_t lock;
    shelved_list objects, uploads; /* sorted by key */
    int64_t now_ms;
    size_t page; /* items in one page of a listing, or keys in one batch of deletes */
    bool keeps_versions;
    size_t capacity; /* with this many objects and uploads it is full; 0 for no limit */
};

enum request {
    REQUEST_PUT,
    REQUEST_GET,
    REQUEST_LIST,
    REQUEST_DELETE,
    REQUEST_UPLOADS,
    REQUEST_ABORT,
    REQUEST_KINDS
};

/* One process's connection to a shelf, with a root of the default template on it. It must not be moved. */
struct client {
    struct store store;
    struct shelf *shelf;
    s3ckpt_root root;
    atomic_size_t requests[REQUEST_KINDS];
    /* Runs with no lock held. A failure is returned in place of the request. */
    s3ckpt_status (*before)(struct client *client, enum request request, const char *key);
    void *user;
};

void shelf_init(struct shelf *shelf);
void shelf_free(struct shelf *shelf);
void shelf_put(struct shelf *shelf, const char *key, const void *data, size_t size);
void shelf_begin_upload(struct shelf *shelf, const char *key, int64_t modified_ms);
void shelf_delete(struct shelf *shelf, const char *key);
/* The first object whose key starts with the prefix, or NULL. */
struct shelved *shelf_find(struct shelf *shelf, const char *prefix);
/* Copies every object under a prefix, as an S3 tool would. */
void shelf_copy(struct shelf *shelf, const char *from, const char *to);
/* Changes whenever an object or upload does. */
uint64_t shelf_digest(const struct shelf *shelf);

/* With one connection, every request is made on the calling thread. */
void client_open(struct client *client, struct shelf *shelf, int connections);
void client_close(struct client *client);
size_t client_requests(const struct client *client);

#endif
