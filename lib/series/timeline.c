#include "series/timeline.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "series/scan.h"
#include "store/deletion.h"

#define CLAIMS NOTES_FOLDER "timelines/"
#define CLAIM_SECONDS 10.0
/* Each of two machines knows the store's clock only to within a second. */
#define CLOCK_DOUBT_MS 2000

typedef ARRAY(int64_t) number_list;

static struct key claim_key(int64_t timeline)
{
    return key_format(CLAIMS "%" PRId64, timeline);
}

static s3ckpt_status see_claim(void *user, const struct store_item *item, s3ckpt_error *error)
{
    int64_t timeline = strtoll(item->key + strlen(CLAIMS), NULL, 10);
    /* This bound leaves room for later timelines below the limit in a manifest's key. */
    if (timeline <= 0 || timeline >= INT64_MAX / 4 || strcmp(item->key, claim_key(timeline).text) != 0)
        return S3CKPT_OK;
    return array_push((number_list *)user, timeline) ? S3CKPT_OK : fail_memory(error);
}

s3ckpt_status timeline_last_claimed(struct series *series, int64_t *timeline, const struct call *call)
{
    SCOPED(array_free) number_list claims = {0};
    s3ckpt_status status = series->store->ops->list(series->store, CLAIMS, true, see_claim, &claims, call);
    *timeline = 0;
    for (size_t i = 0; i < claims.count; i++)
        *timeline = MAX(*timeline, claims.items[i]);
    return status;
}

/* A span runs from the caller's request until now, by the store's clock. */
struct span {
    int64_t asked_ms, now_ms;
};

static struct span span_since(struct store *store, int64_t asked_ms)
{
    store_check_clock(store);
    int64_t now_ms = store->ops->now_ms(store);
    return (struct span){now_ms - MAX(clock_wall_ms() - asked_ms, 0), now_ms};
}

/*
 * Returns false for a timeline that was begun while this call was stalled, and so must win. A number that
 * lies in the future comes from a wrong clock, and counts as earlier.
 */
static bool came_earlier(int64_t timeline, struct span span)
{
    return timeline <= span.asked_ms + CLOCK_DOUBT_MS || timeline > span.now_ms + CLOCK_DOUBT_MS;
}

static void rise_above(int64_t *timeline, int64_t other, struct span span)
{
    if (came_earlier(other, span))
        *timeline = MAX(*timeline, other + 1);
}

/* Only the highest claim matters, so those below it are deleted. The next rewind takes any that are left. */
static void write_claim(struct series *series, int64_t timeline, const number_list *claims,
                        const struct call *call)
{
    const struct call *brief = BRIEF_CALL(CLAIM_SECONDS, call->cancel, call->traffic);
    if (store_put_bytes(series->store, claim_key(timeline).text, "", 0, brief) != S3CKPT_OK) {
        log_print(series->log, S3CKPT_LOG_INFO, "the new timeline could not be claimed: %s",
                  brief->error->message);
        return;
    }
    struct deletion lower = {0};
    for (size_t i = 0; i < claims->count; i++)
        if (claims->items[i] < timeline)
            deletion_add(&lower, claim_key(claims->items[i]).text);
    deletion_run(&lower, series->store, brief);
}

s3ckpt_status timeline_claim(struct series *series, int64_t asked_ms, int64_t *timeline,
                             const struct call *call)
{
    SCOPED(array_free) number_list claims = {0};
    struct store *store = series->store;
    TRY(store->ops->list(store, CLAIMS, true, see_claim, &claims, call));
    struct span span = span_since(store, asked_ms);
    int64_t own = atomic_load(&series->timeline);
    *timeline = MAX(span.asked_ms, MAX(own, 1) + 1);
    for (size_t i = 0; i < claims.count; i++)
        rise_above(timeline, claims.items[i], span);

    /* A timeline has no claim if an earlier release began it, or if its checkpoints were copied in. */
    SCOPED(array_free) head_list heads = {0};
    TRY(series_scan(series, &heads, call));
    span = span_since(store, asked_ms);
    for (size_t i = 0; i < heads.count; i++)
        rise_above(timeline, heads.items[i].id.timeline, span);
    write_claim(series, *timeline, &claims, call);
    /* A cancelled call may have written no claim, so the rewind is left to the next. */
    return cancel_check(call->cancel, call->error);
}

s3ckpt_status timeline_current(struct series *series, int64_t asked_ms, int64_t *timeline, struct head *top,
                               const struct call *call)
{
    SCOPED(array_free) head_list heads = {0};
    s3ckpt_status status = series_scan(series, &heads, call);
    struct span span = span_since(series->store, asked_ms);
    *top = heads.count ? heads.items[heads.count - 1] : (struct head){0};
    *timeline = 1;
    for (size_t i = 0; i < heads.count; i++)
        if (came_earlier(heads.items[i].id.timeline, span))
            *timeline = heads.items[i].id.timeline;
    return status;
}

void timeline_join(struct series *series, int64_t timeline)
{
    if (timeline > atomic_load(&series->timeline))
        atomic_store(&series->timeline, timeline);
}
