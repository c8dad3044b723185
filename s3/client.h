/* This is the client's internal state, which all of its operations share. */
#ifndef S3_CLIENT_H
#define S3_CLIENT_H

#include "s3/credentials/credentials.h"

/* A route says how to address and sign requests. The store's refusals may correct it. */
struct route {
    char region[REGION_SIZE];
    bool virtual_hosted;
    int64_t signing_offset_ms;
};

struct s3_client {
    char bucket[256];
    pid_t process;
    struct log *log;
    struct s3_settings settings;
    struct connections connections;
    struct credentials credentials;
    struct throttle throttle;
    struct meter bulk_reads, bulk_writes, small_requests;

    /* The client learns these from replies, and never clears them. */
    atomic_bool answered, refuses_crc, needs_md5, refuses_batch_delete;
    atomic_bool reached;         /* Something accepted a connection, if only a gateway. */
    atomic_bool saw_versions;    /* A reply named an object's version. */
    atomic_bool like_minio;      /* A reply bore the marks of MinIO. */
    atomic_bool outage_reported; /* One worker has warned of the current outage. */

    pthread_mutex_t lock; /* It guards the members below. */
    struct route route;
    int64_t clock_offset_ms; /* This is the store's time minus ours. */
};

struct route client_route(struct s3_client *client);
/* Updates the clock offset from a reply. */
void client_note_clock(struct s3_client *client, const struct http_reply *reply);
/* Corrects the route after a refusal of `used`. Returns true if a new attempt would differ. */
bool client_correct(struct s3_client *client, const struct route *used, const struct http_reply *reply,
                    const struct error_reply *error_reply);

#endif
