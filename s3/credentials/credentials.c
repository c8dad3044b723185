#include "s3/credentials/credentials.h"

#include <string.h>

#include "base/clock.h"
#include "base/random.h"

static const double QUIET_SECONDS = 1;
enum { MINUTE_MS = 60 * 1000, LONGEST_PAUSE_MS = 30 * 1000 };

static bool same_keys(const struct keys *a, const struct keys *b)
{
    return strcmp(a->id, b->id) == 0 && strcmp(a->secret, b->secret) == 0 && strcmp(a->token, b->token) == 0;
}

static bool usable(const struct credentials *credentials, int64_t now_ms)
{
    int64_t expires = credentials->found.keys.expires_ms;
    return credentials->found.source != SOURCE_NONE && (!expires || now_ms < expires);
}

/*
 * Keys are renewed 10 to 15 minutes early, so that ranks ask at different times, or half way if that is
 * later.
 */
static int64_t renewal_time(int64_t expires_ms, int64_t now_ms)
{
    int64_t lead = (int64_t)((10 + 5 * random_unit()) * MINUTE_MS);
    return expires_ms ? expires_ms - MIN(lead, MAX(expires_ms - now_ms, 0) / 2) : 0;
}

/* The caller holds the lock, which is released meanwhile. This fails only if the call was cancelled. */
static s3ckpt_status fetch(struct credentials *credentials, int64_t now_ms, const struct call *call)
{
    enum credential_source known = credentials->found.source;
    credentials->fetching = true;
    credentials->after_refusal = false;
    pthread_mutex_unlock(&credentials->lock);
    s3ckpt_error error = {0};
    struct key_search search = {.settings = credentials->connections->settings,
                                .connections = credentials->connections,
                                .call = &(struct call){.cancel = call->cancel, .error = &error},
                                .now_ms = now_ms};
    s3ckpt_status status = search_chain(&search, known);
    s3ckpt_status cancelled = status == S3CKPT_OK ? S3CKPT_OK : cancel_check(call->cancel, call->error);
    if (status == S3CKPT_OK)
        log_print(credentials->log, S3CKPT_LOG_DEBUG, "took credentials from %s", search.found.origin);
    else if (known != SOURCE_NONE && cancelled == S3CKPT_OK)
        log_print(credentials->log, S3CKPT_LOG_WARNING, "cannot renew the credentials: %s", error.message);

    pthread_mutex_lock(&credentials->lock);
    credentials->fetching = false;
    pthread_cond_broadcast(&credentials->fetched);
    TRY(cancelled);
    bool changed = status == S3CKPT_OK && !same_keys(&search.found.keys, &credentials->found.keys);
    if (status == S3CKPT_OK) {
        credentials->found = search.found;
        credentials->renew_ms = renewal_time(search.found.keys.expires_ms, now_ms);
        error.status = S3CKPT_OK;
    } else if (credentials->renew_ms) {
        credentials->renew_ms =
            now_ms + MIN((credentials->found.keys.expires_ms - now_ms) / 4, LONGEST_PAUSE_MS);
    }
    credentials->failure = error;
    credentials->transient = search.transient;
    credentials->quiet_until = changed && usable(credentials, now_ms) ? 0 : clock_now() + QUIET_SECONDS;
    return S3CKPT_OK;
}

static s3ckpt_status await_fetch(struct credentials *credentials, const struct call *call)
{
    while (credentials->fetching)
        TRY(cancel_wait(call->cancel, &credentials->fetched, &credentials->lock, call->error));
    return S3CKPT_OK;
}

s3ckpt_status credentials_get(struct credentials *credentials, int64_t now_ms, struct keys *keys,
                              bool *transient, const struct call *call)
{
    *transient = false;
    LOCKED(&credentials->lock);
    if (!usable(credentials, now_ms))
        TRY(await_fetch(credentials, call));
    bool due = !usable(credentials, now_ms) || (credentials->renew_ms && now_ms >= credentials->renew_ms);
    if (due && !credentials->fetching && clock_now() >= credentials->quiet_until)
        TRY(fetch(credentials, now_ms, call));
    *keys = credentials->found.keys;
    /* Keys that look expired are still tried if the source has no others: our clock may be the wrong one. */
    if (usable(credentials, now_ms) || credentials->failure.status == S3CKPT_OK)
        return S3CKPT_OK;
    *transient = credentials->transient;
    return error_copy(call->error, &credentials->failure);
}

s3ckpt_status credentials_renew(struct credentials *credentials, int64_t now_ms, const struct keys *refused,
                                bool *transient, const struct call *call)
{
    *transient = false;
    LOCKED(&credentials->lock);
    s3ckpt_status status = await_fetch(credentials, call);
    if (status == S3CKPT_OK && same_keys(refused, &credentials->found.keys) &&
        (!credentials->after_refusal || clock_now() >= credentials->quiet_until)) {
        status = fetch(credentials, now_ms, call);
        credentials->after_refusal = status == S3CKPT_OK;
    }
    if (status == S3CKPT_OK && same_keys(refused, &credentials->found.keys)) {
        *transient = credentials->failure.status != S3CKPT_OK && credentials->transient;
        status = S3CKPT_DENIED;
    }
    return status;
}

void credentials_describe(struct credentials *credentials, char *origin, size_t size, bool *lapse)
{
    LOCKED(&credentials->lock);
    const struct sourced_keys *found = &credentials->found;
    text_print(origin, size, "%s", found->origin);
    *lapse = *found->keys.token && !found->keys.expires_ms;
}
