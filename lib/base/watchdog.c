#include "base/watchdog.h"

#include "base/clock.h"

#define SUSPENSION_SECONDS 3.0

static const char *const descriptions[WATCHED_KINDS] = {
    [WATCHED_READ_CALLBACK] = "a read of the state's data",
    [WATCHED_WRITE_CALLBACK] = "a write of the state's data",
    [WATCHED_MEMORY] = "an access to the state's memory",
    [WATCHED_FILE] = "a read or write in the root's directory",
    [WATCHED_PROGRESS_CALLBACK] = "the progress callback",
    [WATCHED_LOG_CALLBACK] = "the log callback",
    [WATCHED_PREPARE_CALLBACK] = "the prepare callback",
    [WATCHED_CONFIRM_CALLBACK] = "the confirm callback",
};

/* Describes a call that some thread is inside, or returns NULL. The lock must be held. */
static const char *current_call(const struct watchdog *watchdog)
{
    for (int kind = 0; kind < WATCHED_KINDS; kind++)
        if (watchdog->inside[kind])
            return descriptions[kind];
    return NULL;
}

void watchdog_enter(struct watchdog *watchdog, enum watched kind)
{
    if (!watchdog)
        return;
    double now = clock_now();
    LOCKED(&watchdog->lock);
    if (!current_call(watchdog))
        watchdog->last_progress = watchdog->last_look = now;
    watchdog->inside[kind]++;
}

void watchdog_leave(struct watchdog *watchdog, enum watched kind)
{
    if (!watchdog)
        return;
    double now = clock_now();
    LOCKED(&watchdog->lock);
    if (kind != WATCHED_LOG_CALLBACK)
        watchdog->last_progress = watchdog->last_look = now;
    watchdog->inside[kind]--;
}

bool watchdog_is_inside(struct watchdog *watchdog, enum watched kind)
{
    if (!watchdog)
        return false;
    LOCKED(&watchdog->lock);
    return watchdog->inside[kind] > 0;
}

static double look(struct watchdog *watchdog, const char **call)
{
    if (!watchdog)
        return 0;
    LOCKED(&watchdog->lock);
    double now = clock_now();
    if (now - watchdog->last_look > SUSPENSION_SECONDS)
        watchdog->last_progress += now - watchdog->last_look;
    watchdog->last_look = now;
    *call = current_call(watchdog);
    return *call ? now - watchdog->last_progress : 0;
}

double watchdog_stalled_seconds(struct watchdog *watchdog)
{
    return look(watchdog, &(const char *){0});
}

s3ckpt_status watchdog_check(struct watchdog *watchdog, s3ckpt_error *error)
{
    const char *call = NULL;
    if (!watchdog || look(watchdog, &call) <= watchdog->timeout_seconds)
        return S3CKPT_OK;
    return fail(
        error, S3CKPT_TIMEOUT,
        "no progress for %g s, since %s has not returned; look for a dead mount, or raise the timeout",
        watchdog->timeout_seconds, call);
}
