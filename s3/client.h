/* What the parts of the client share. */
#ifndef S3_CLIENT_H
#define S3_CLIENT_H

#include <sys/types.h>

#include "s3/credentials/credentials.h"
#include "s3/s3.h"
#include "s3/throttle.h"

/* How requests must be addressed and signed, which the store's refusals may correct. */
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

    /* Learnt from replies. Each only ever turns true. */
    atomic_bool answered, refuses_crc, needs_md5, refuses_batch_delete;
    atomic_bool reached;         /* something took a connection, if only a gateway */
    atomic_bool saw_versions;    /* a reply named an object's version */
    atomic_bool outage_reported; /* so that many workers give one warning */

    pthread_mutex_t lock; /* guards the rest */
    struct route route;
    int64_t clock_offset_ms; /* the store's clock less ours */
    double quickest_seconds;
};

struct route client_route(struct s3_client *client);
/* Takes note of a reply's Date, and of how soon it came. */
void client_note_timing(struct s3_client *client, const struct http_reply *reply);
/* Learns from the refusal of a request sent by `used`. True if a new attempt would differ. */
bool client_correct(struct s3_client *client, const struct route *used, const struct http_reply *reply,
                    const struct error_reply *error_reply);

#endif
