#include "commit/admit.h"

#include <stdlib.h>
#include <string.h>

#include "survey/series.h"

/* The last of the series, or one with timeline 0. */
static s3ckpt_status find_top(s3ckpt_root *root, struct head *top, const struct call *call)
{
    head_list heads = {0};
    s3ckpt_status status = series_scan(root, &heads, call);
    *top = !status && heads.count ? heads.items[heads.count - 1] : (struct head){0};
    free(heads.items);
    return status;
}

s3ckpt_status admit_place(const struct commit *commit, struct placement *place, const struct call *call)
{
    s3ckpt_root *root = commit->root;
    *place = (struct placement){0};
    if (commit->named)
        return S3CKPT_OK;
    bool rewinding = atomic_load(&root->rewinding);
    int64_t last_step = atomic_load(&root->highest_step);
    place->timeline = atomic_load(&root->timeline);
    place->latest = !rewinding && last_step != S3CKPT_NO_STEP && commit->step >= last_step;
    if (place->latest)
        return S3CKPT_OK;

    struct head top;
    TRY(find_top(root, &top, call));
    if (rewinding)
        place->timeline = MAX(place->timeline, top.id.timeline) + 1;
    else if (!place->timeline)
        place->timeline = MAX(top.id.timeline, 1);
    place->latest =
        place->timeline != top.id.timeline ? place->timeline > top.id.timeline : commit->step >= top.step;
    if (!place->latest)
        memcpy(place->behind, top.name, NAME_SIZE);
    return S3CKPT_OK;
}

s3ckpt_status admit_over(const struct commit *commit, const struct placement *place,
                         const struct commit_id *existing, bool pinned, s3ckpt_error *error)
{
    const char *url = commit->root->store->url;
    /* An older timeline's steps below the latest may be the very ones that the rewind went back to. */
    bool abandoned = place->latest && existing->timeline > 0 && existing->timeline < place->timeline;
    if (!commit->replace && !abandoned)
        return fail(error, S3CKPT_EXISTS,
                    "%s/%s already exists; save under another %s, or choose to overwrite it", url,
                    commit->name, commit->named ? "name" : "step");
    /* A run id starts with its time. So a job that stalled does not undo the work of its successor. */
    if (commit_id_compare(existing, &commit->found) != 0 && strcmp(existing->save, commit->save) > 0)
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
    s3ckpt_status status = series_head(root, commit->name, &existing, call);
    if (status)
        return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
    commit->found = existing.id;

    /* Scanning the series takes a request for each checkpoint, so other ranks do without where they can. */
    struct placement place = {
        .timeline = atomic_load(&root->rewinding) ? INT64_MAX : atomic_load(&root->timeline), .latest = true};
    if (!commit->replace && (commit->named || !place.timeline || root_coordinates(root)))
        TRY(admit_place(commit, &place, call));
    bool pinned = false;
    TRY(root->store->ops->list(root->store, key_pin(commit->name).text, true, see_pin, &pinned, call));
    return admit_over(commit, &place, &existing.id, pinned, call->error);
}
