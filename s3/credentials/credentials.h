/* A client finds its credentials at first use, and one thread renews them before they expire. */
#ifndef S3_CREDENTIALS_CREDENTIALS_H
#define S3_CREDENTIALS_CREDENTIALS_H

#include "base/log.h"
#include "s3/credentials/source.h"
#include "s3/reply.h"

/* Set the first two members, and zero the others. */
struct credentials {
    struct connections *connections;
    struct log *log;

    pthread_mutex_t lock; /* It guards the members below. */
    pthread_cond_t fetched;
    bool fetching;
    struct sourced_keys found; /* Its source is SOURCE_NONE until a fetch succeeds. */
    int64_t renew_ms;          /* The next fetch is due then, or never if it is 0. */

    /* The last fetch's result is reused until this time, so that many workers make one request. */
    double quiet_until;
    bool after_refusal; /* The last fetch was made because the store refused the keys. */
    s3ckpt_error failure;
    bool transient;
};

/* `now_ms` is by the store's clock. On failure, *transient tells whether waiting may help. */
s3ckpt_status credentials_get(struct credentials *credentials, int64_t now_ms, struct keys *keys,
                              bool *transient, const struct call *call);
/* Call this when the store refuses these keys. It succeeds if the source now has others. */
s3ckpt_status credentials_renew(struct credentials *credentials, int64_t now_ms, const struct keys *refused,
                                bool *transient, const struct call *call);
/* Tells where the keys came from, and whether they are temporary and cannot be renewed. */
void credentials_describe(struct credentials *credentials, char *origin, size_t size, bool *lapse);

#endif
