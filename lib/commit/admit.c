#include "commit/commit.h"

#include <string.h>

#include "series/timeline.h"

static s3ckpt_status take_up_rewind(struct series *series, const struct call *call)
{
    int64_t asked_ms = atomic_load(&series->rewind_asked_ms), timeline;
    if (!asked_ms)
        return S3CKPT_OK;
    TRY(timeline_claim(series, asked_ms, &timeline, call));
    timeline_join(series, timeline);
    atomic_store(&series->highest_step, S3CKPT_NO_STEP);
    atomic_store(&series->rewind_asked_ms, 0);
    return S3CKPT_OK;
}

static s3ckpt_status find_place(struct commit *commit, const struct call *call)
{
    struct series *series = commit->series;
    struct placement *place = &commit->place;
    TRY(take_up_rewind(series, call));
    int64_t last_step = atomic_load(&series->highest_step);
    place->timeline = atomic_load(&series->timeline);
    place->latest = last_step != S3CKPT_NO_STEP && commit->step >= last_step;
    if (place->latest)
        return S3CKPT_OK;

    const struct head *top = &place->top;
    TRY(place->timeline ? series_top(series, &place->top, call)
                        : timeline_current(series, commit->asked_ms, &place->timeline, &place->top, call));
    place->latest =
        place->timeline != top->id.timeline ? place->timeline > top->id.timeline : commit->step >= top->step;
    return S3CKPT_OK;
}

/*
 * A scan of the series takes a request for each checkpoint, so ranks that do not publish avoid it where they
 * can.
 */
static s3ckpt_status guess_place(struct commit *commit, const struct call *call)
{
    struct series *series = commit->series;
    struct placement *place = &commit->place;
    place->timeline = atomic_load(&series->rewind_asked_ms) ? INT64_MAX : atomic_load(&series->timeline);
    place->latest = true;
    return place->timeline || commit->replace ? S3CKPT_OK : find_place(commit, call);
}

/* A claim is seen in one request, but only a scan tells whether its launch has committed anything. */
s3ckpt_status commit_find_successor(void *user, const struct call *call)
{
    struct commit *commit = user;
    struct placement *place = &commit->place;
    int64_t claimed;
    if (!place->latest)
        return S3CKPT_OK;
    TRY(timeline_last_claimed(commit->series, &claimed, call));
    if (claimed > place->timeline)
        TRY(series_top(commit->series, &place->top, call));
    place->latest &= place->top.id.timeline <= place->timeline;
    return S3CKPT_OK;
}

void commit_report_place(struct commit *commit, const s3ckpt_error *unchecked)
{
    struct series *series = commit->series;
    const struct placement *place = &commit->place;
    if (commit->named)
        return;
    if (place->latest && unchecked)
        log_warn(series->log, &commit->warnings,
                 "%s is committed, but whether another launch has rewound could not be checked: %s",
                 commit->name, unchecked->message);
    if (place->latest)
        atomic_store(&series->highest_step, commit->step);
    else if (place->top.id.timeline > place->timeline)
        log_warn(series->log, &commit->warnings,
                 "%s is saved behind %s, which stays the latest checkpoint, since another launch has rewound "
                 "later than this one; stop this launch, or rewind again to take over",
                 commit->name, place->top.name);
    else
        log_warn(series->log, &commit->warnings,
                 "%s is saved behind %s, which stays the latest checkpoint; to roll back to it, save or "
                 "restore with rewind",
                 commit->name, place->top.name);
}

s3ckpt_status commit_may_replace(const struct commit *commit, const struct commit_id *existing, bool pinned,
                                 s3ckpt_error *error)
{
    const char *url = commit->series->store->url;
    const struct placement *place = &commit->place;
    if (place->timeline && existing->timeline > place->timeline)
        return fail(error, S3CKPT_EXISTS,
                    "%s/%s was saved by another launch, which has rewound later than this one; stop this "
                    "launch, or rewind again to take over",
                    url, commit->name);
    /*
     * A rewind may save over the steps that it abandoned, but not over earlier ones, which it may have gone
     * back to.
     */
    bool abandoned = place->latest && existing->timeline > 0 && existing->timeline < place->timeline;
    if (!commit->replace && !abandoned)
        return fail(error, S3CKPT_EXISTS,
                    "%s/%s already exists; save under another %s, or choose to overwrite it", url,
                    commit->name, commit->named ? "name" : "step");
    /*
     * A run id starts with its launch's time, so this keeps a job that stalled from undoing its successor's
     * work.
     */
    if (existing->timeline == place->timeline && commit_id_compare(existing, &commit->found) != 0 &&
        strcmp(existing->save, commit->save) > 0)
        return fail_overtaken(commit, error);
    if (pinned)
        return fail(error, S3CKPT_DENIED, "%s/%s is pinned; unpin it before saving over it", url,
                    commit->name);
    return S3CKPT_OK;
}

static s3ckpt_status find_existing(void *user, const struct call *call)
{
    struct commit *commit = user;
    struct head existing;
    s3ckpt_status status = series_head(commit->series, commit->name, &existing, call);
    commit->found = existing.id;
    return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
}

s3ckpt_status commit_admit(struct commit *commit, const struct call *call)
{
    struct series *series = commit->series;
    struct side_task existing;
    side_start(&existing, series->network, find_existing, commit, call);
    s3ckpt_status status = commit->publishes && !commit->named ? find_place(commit, call) : S3CKPT_OK;
    TRY(side_finish(&existing, status, call->error));
    if (!commit->found.save[0])
        return S3CKPT_OK;
    if (!commit->publishes && !commit->named)
        TRY(guess_place(commit, call));
    SCOPED(folder_free) struct folder pins = {0};
    TRY(folder_list_part(series->store, commit->name, "pin", SIZE_MAX, &pins, call));
    return commit_may_replace(commit, &commit->found, folder_is_pinned(&pins), call->error);
}
