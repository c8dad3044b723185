#include "base/call.h"

#include "base/size.h"

void traffic_add(struct traffic *to, const struct traffic *from)
{
    if (to) {
        atomic_fetch_add(&to->requests, from->requests);
        atomic_fetch_add(&to->retries, from->retries);
        atomic_fetch_add(&to->capped_micros, from->capped_micros);
        atomic_fetch_add(&to->throttled_micros, from->throttled_micros);
    }
}

void cancel_request(struct cancel *cancel)
{
    atomic_store(&cancel->requested, true);
}

s3ckpt_status cancel_check(struct cancel *cancel, s3ckpt_error *error)
{
    for (; cancel; cancel = cancel->parent) {
        if (!atomic_load(&cancel->requested) && cancel->interrupted &&
            pthread_equal(cancel->owner, pthread_self()) && cancel->interrupted(cancel->user))
            cancel_request(cancel);
        if (atomic_load(&cancel->requested))
            return fail(error, S3CKPT_CANCELLED, "cancelled");
        if (cancel->deadline > 0 && clock_now() >= cancel->deadline)
            return fail(error, S3CKPT_TIMEOUT, "the deadline passed");
        TRY(watchdog_check(cancel->watchdog, error));
    }
    return S3CKPT_OK;
}

s3ckpt_status cancel_sleep(struct cancel *cancel, double seconds, s3ckpt_error *error)
{
    double end = clock_now() + seconds;
    for (;;) {
        TRY(cancel_check(cancel, error));
        double left = end - clock_now();
        if (left <= 0)
            return S3CKPT_OK;
        clock_sleep(MIN(left, CANCEL_POLL_SECONDS));
    }
}

s3ckpt_status cancel_wait(struct cancel *cancel, pthread_cond_t *condition, pthread_mutex_t *lock,
                          s3ckpt_error *error)
{
    clock_wait(condition, lock, CANCEL_POLL_SECONDS);
    pthread_mutex_unlock(lock);
    s3ckpt_status status = cancel_check(cancel, error);
    pthread_mutex_lock(lock);
    return status;
}
