#include "commit/admit.h"

#include <string.h>

#include "survey/timeline.h"

static s3ckpt_status take_up_rewind(s3ckpt_root *root, const struct call *call)
{
    int64_t asked_ms = atomic_load(&root->rewind_asked_ms), timeline;
    if (!asked_ms)
        return S3CKPT_OK;
    TRY(timeline_claim(root, asked_ms, &timeline, call));
    timeline_join(root, timeline);
    atomic_store(&root->highest_step, S3CKPT_NO_STEP);
    atomic_store(&root->rewind_asked_ms, 0);
    return S3CKPT_OK;
}

static s3ckpt_status find_place(struct commit *commit, const struct call *call)
{
    s3ckpt_root *root = commit->root;
    struct placement *place = &commit->place;
    TRY(take_up_rewind(root, call));
    int64_t last_step = atomic_load(&root->highest_step);
    place->timeline = atomic_load(&root->timeline);
    place->latest = last_step != S3CKPT_NO_STEP && commit->step >= last_step;
    if (place->latest)
        return S3CKPT_OK;

    const struct head *top = &place->top;
    TRY(place->timeline ? series_top(root, &place->top, call)
                        : timeline_current(root, commit->asked_ms, &place->timeline, &place->top, call));
    place->latest =
        place->timeline != top->id.timeline ? place->timeline > top->id.timeline : commit->step >= top->step;
    return S3CKPT_OK;
}

/* Scanning the series takes a request for each checkpoint, so other ranks do without where they can. */
static s3ckpt_status guess_place(struct commit *commit, const struct call *call)
{
    s3ckpt_root *root = commit->root;
    struct placement *place = &commit->place;
    place->timeline = atomic_load(&root->rewind_asked_ms) ? INT64_MAX : atomic_load(&root->timeline);
    place->latest = true;
    return place->timeline || commit->replace ? S3CKPT_OK : find_place(commit, call);
}

/* A claim is seen in one request. Only the series tells whether its launch has committed anything. */
static s3ckpt_status look_for_successor(struct commit *commit, const struct call *call)
{
    struct placement *place = &commit->place;
    int64_t claimed;
    TRY(timeline_last_claimed(commit->root, &claimed, call));
    if (claimed > place->timeline)
        TRY(series_top(commit->root, &place->top, call));
    place->latest &= place->top.id.timeline <= place->timeline;
    return S3CKPT_OK;
}

void admit_report(struct commit *commit, const struct call *call)
{
    s3ckpt_root *root = commit->root;
    const struct placement *place = &commit->place;
    if (commit->named)
        return;
    if (place->latest && look_for_successor(commit, call) != S3CKPT_OK)
        log_warn(&root->log, &commit->warnings,
                 "%s is committed, but whether another launch has rewound could not be checked: %s",
                 commit->name, call->error->message);
    if (place->latest)
        atomic_store(&root->highest_step, commit->step);
    else if (place->top.id.timeline > place->timeline)
        log_warn(&root->log, &commit->warnings,
                 "%s is saved behind %s, which stays the latest checkpoint, since another launch has rewound "
                 "later than this one; stop this launch, or rewind again to take over",
                 commit->name, place->top.name);
    else
        log_warn(&root->log, &commit->warnings,
                 "%s is saved behind %s, which stays the latest checkpoint; to roll back to it, save or "
                 "restore with rewind",
                 commit->name, place->top.name);
}

s3ckpt_status admit_over(const struct commit *commit, const struct commit_id *existing, bool pinned,
                         s3ckpt_error *error)
{
    const char *url = commit->root->store->url;
    const struct placement *place = &commit->place;
    if (place->timeline && existing->timeline > place->timeline)
        return fail(error, S3CKPT_EXISTS,
                    "%s/%s was saved by another launch, which has rewound later than this one; stop this "
                    "launch, or rewind again to take over",
                    url, commit->name);
    /* An older timeline's steps below the latest may be the very ones that the rewind went back to. */
    bool abandoned = place->latest && existing->timeline > 0 && existing->timeline < place->timeline;
    if (!commit->replace && !abandoned)
        return fail(error, S3CKPT_EXISTS,
                    "%s/%s already exists; save under another %s, or choose to overwrite it", url,
                    commit->name, commit->named ? "name" : "step");
    /* A run id starts with its time. So a job that stalled does not undo the work of its successor. */
    if (existing->timeline == place->timeline && commit_id_compare(existing, &commit->found) != 0 &&
        strcmp(existing->save, commit->save) > 0)
        return fail_overtaken(commit, error);
    if (pinned)
        return fail(error, S3CKPT_DENIED, "%s/%s is pinned; unpin it before saving over it", url,
                    commit->name);
    return S3CKPT_OK;
}

static s3ckpt_status see_pin(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct commit_id id;
    (void)error;
    *(bool *)user |= key_classify(strchr(item->key, '/') + 1, &id) == KEY_PIN;
    return S3CKPT_OK;
}

s3ckpt_status commit_precheck(struct commit *commit, const struct call *call)
{
    s3ckpt_root *root = commit->root;
    struct head existing;
    if (commit->publishes && !commit->named)
        TRY(find_place(commit, call));
    s3ckpt_status status = series_head(root, commit->name, &existing, call);
    if (status)
        return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
    commit->found = existing.id;
    if (!commit->publishes && !commit->named)
        TRY(guess_place(commit, call));
    bool pinned = false;
    TRY(root->store->ops->list(root->store, key_pin(commit->name).text, true, see_pin, &pinned, call));
    return admit_over(commit, &existing.id, pinned, call->error);
}
