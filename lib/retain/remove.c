#include "retain/dependents.h"
#include "retain/erase.h"
#include "retain/orphans.h"
#include "root.h"
#include "series/choose.h"

static s3ckpt_status refuse_pinned(const struct store *store, const struct folder_summary *summary,
                                   s3ckpt_error *error)
{
    return fail(error, S3CKPT_DENIED, "%s/%s is pinned; `s3ckpt unpin` it first", store->url, summary->name);
}

static s3ckpt_status refuse_needed(const struct store *store, const struct folder_summary *summary,
                                   s3ckpt_error *error)
{
    FOR_EACH (const struct save, save, summary->saves) {
        if (save->verdict == KEEP_NEEDED)
            return fail(error, S3CKPT_DENIED,
                        "%s/%s is not removed, since %s needs its data; remove that first", store->url,
                        summary->name, save->needed_by);
        if (save->verdict == KEEP_HELD)
            return fail(
                error, S3CKPT_DENIED,
                "%s/%s is not removed, since a save in flight builds on it; if that save has died, try "
                "again once it has been idle for an hour, or sweep it with `s3ckpt prune --grace`",
                store->url, summary->name);
    }
    return S3CKPT_OK;
}

/* This comes before any mark, which would make a trainer write its next save whole. */
static s3ckpt_status check_unneeded(struct series *series, struct inventory *inventory,
                                    const struct call *call)
{
    struct folder_summary *summary = inventory->folders.items;
    SCOPED(inventory_free) struct inventory root = {0};
    if (!dependents_matter(summary) && !summary->holds.count)
        return S3CKPT_OK;
    TRY(inventory_take_later(series, &inventory->folders, &root, call));
    struct rules rules = {.policy = &S3CKPT_POLICY(.grace_seconds = MARK_LIFETIME_MS / 1000.0),
                          .now_ms = series->store->ops->now_ms(series->store),
                          .sweep = true};
    dependents_judge_holds(summary, &root.folders, &rules, "");
    TRY(dependents_protect(&inventory->folders, &root.folders, call->error));
    return refuse_needed(series->store, summary, call->error);
}

s3ckpt_status s3ckpt_remove(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error)
{
    struct cancel cancel;
    const struct call *call = &(struct call){.cancel = &cancel, .error = error};
    char folder[NAME_SIZE];
    TRY(root_enter(root, &cancel, error));
    struct series *series = &root->series;
    TRY(series_folder_name(series, step, name, folder, error));
    SCOPED(inventory_free) struct inventory inventory = {0};
    struct store *store = series->store;
    store_check_clock(store);
    TRY(inventory_take(series, &(struct scope){.name = folder, .uploads = true}, &inventory, NULL, call));
    TRY(inventory_examine(series, &inventory, &(struct examination){.quick = true}, NULL, call));
    struct folder_summary *summary = inventory.folders.items;
    if (!inventory.folders.count || !summary->saves.count)
        return fail(error, S3CKPT_NOT_FOUND,
                    "there is no %s in %s to remove; `s3ckpt ls` shows what there is", folder, store->url);
    if (summary->pinned)
        return refuse_pinned(store, summary, error);
    FOR_EACH (const struct save, save, summary->saves)
        if (save->soundness == SAVE_TOO_NEW)
            return fail(error, S3CKPT_TOO_NEW, "%s is not removed: %s", folder, save->problem);

    plan_removal(summary);
    TRY(check_unneeded(series, &inventory, call));
    TRY(erase_dropped(series, &inventory.folders, call));
    TRY(refuse_needed(store, summary, error));
    FOR_EACH (const struct save, save, summary->saves) {
        if (save->verdict == KEEP_PINNED)
            return refuse_pinned(store, summary, error);
        if (save->verdict == KEEP_CONTESTED)
            return fail(error, S3CKPT_CANCELLED,
                        "%s/%s changed while it was being removed, and is left; look at it with `s3ckpt ls`",
                        store->url, folder);
    }
    return orphans_sweep_uploads(store, &inventory.orphans,
                                 &(struct rules){.now_ms = store->ops->now_ms(store)}, call);
}
