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

s3ckpt_status admit_timeline(struct commit *commit, bool *highest, const struct call *call)
{
    s3ckpt_root *root = commit->root;
    *highest = false;
    commit->timeline = commit->named ? 0 : atomic_load(&root->timeline);
    if (commit->named)
        return S3CKPT_OK;
    bool rewinding = atomic_load(&root->rewinding);
    int64_t last_step = atomic_load(&root->highest_step);
    *highest = !rewinding && last_step != S3CKPT_NO_STEP && commit->step >= last_step;
    if (*highest)
        return S3CKPT_OK;

    struct head top;
    TRY(find_top(root, &top, call));
    if (rewinding)
        commit->timeline = MAX(commit->timeline, top.id.timeline) + 1;
    else if (!commit->timeline)
        commit->timeline = MAX(top.id.timeline, 1);
    *highest =
        commit->timeline != top.id.timeline ? commit->timeline > top.id.timeline : commit->step >= top.step;
    if (!*highest)
        log_warn(&root->log, &commit->warnings,
                 "%s is saved behind %s, which stays the latest checkpoint; to roll back to it, save or "
                 "restore with rewind",
                 commit->name, top.name);
    return S3CKPT_OK;
}

s3ckpt_status admit_over(const struct commit *commit, int64_t timeline, const struct commit_id *existing,
                         bool pinned, s3ckpt_error *error)
{
    const char *url = commit->root->store->url;
    bool abandoned = existing->timeline > 0 && existing->timeline < timeline;
    if (!commit->replace && !abandoned)
        return fail(error, S3CKPT_EXISTS,
                    "%s/%s already exists; save under another %s, or choose to overwrite it", url,
                    commit->name, commit->named ? "name" : "step");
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

    int64_t timeline = commit->named                   ? 0
                       : atomic_load(&root->rewinding) ? INT64_MAX
                                                       : atomic_load(&root->timeline);
    if (!timeline && !commit->named && !commit->replace) {
        struct head top;
        TRY(find_top(root, &top, call));
        timeline = top.id.timeline;
    }
    bool pinned = false;
    TRY(root->store->ops->list(root->store, key_pin(commit->name).text, true, see_pin, &pinned, call));
    return admit_over(commit, timeline, &existing.id, pinned, call->error);
}
