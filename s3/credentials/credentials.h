/* The credentials that a client signs with: found at first use, and renewed by one thread before they expire.
 */
#ifndef S3_CREDENTIALS_CREDENTIALS_H
#define S3_CREDENTIALS_CREDENTIALS_H

#include "base/log.h"
#include "s3/credentials/source.h"
#include "s3/http.h"
#include "s3/reply.h"

/* Zeroed but for the first three. */
struct credentials {
    const struct s3_settings *settings;
    struct connections *connections;
    struct log *log;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t fetched;
    bool fetching;
    struct sourced_keys found; /* its source is SOURCE_NONE until the first success */
    int64_t renew_ms;          /* when to fetch again, or 0 */

    /* The last fetch answers for its successors for a moment, so that many workers make one request. */
    double quiet_until;
    bool after_refusal; /* it was made because the store refused the keys */
    s3ckpt_error failure;
    bool transient;
};

/* `now_ms` is by the store's clock. On failure, *transient tells whether waiting may help. */
s3ckpt_status credentials_get(struct credentials *credentials, int64_t now_ms, struct keys *keys,
                              bool *transient, const struct call *call);
/* After the store refused these keys. Succeeds if there are others now. */
s3ckpt_status credentials_renew(struct credentials *credentials, int64_t now_ms, const struct keys *refused,
                                bool *transient, const struct call *call);
/* Where they came from, and whether they are temporary with no way to renew them. */
void credentials_describe(struct credentials *credentials, char *origin, size_t size, bool *lapse);

#endif
