#include "retain/inventory.h"
#include "root.h"
#include "series/choose.h"
#include "series/needs.h"
#include "series/records.h"
#include "store/deletion.h"

#define DELETER_WAIT_SECONDS 10.0
#define POLL_SECONDS 0.2

/* A deleter that has marked a base may not have seen this checkpoint, if that was committed after a long
 * stall. */
static s3ckpt_status base_is_safe(struct series *series, const struct head *head, bool *safe,
                                  const struct call *call)
{
    struct store *store = series->store;
    SCOPED(manifest_free) struct manifest manifest = {0};
    s3ckpt_status status = manifest_load(store, head->name, &head->id, &manifest, call);
    if (status || !manifest.needs.count)
        return status == S3CKPT_DAMAGED || status == S3CKPT_TOO_NEW || status == S3CKPT_NOT_FOUND ? S3CKPT_OK
                                                                                                  : status;
    struct standing standing;
    TRY(need_look_for_deleters(series, &manifest.needs.items[manifest.needs.count - 1],
                               store->ops->now_ms(store) - MARK_LIFETIME_MS, &standing, call));
    *safe = !standing.marked;
    return S3CKPT_OK;
}

/*
 * Checks once whether the pin holds. A listing is not a snapshot, and could show the manifest from before a
 * deletion with the marks from after it, so the manifest is looked for again.
 */
static s3ckpt_status pin_holds(struct series *series, const char *name, bool *holds, const struct call *call)
{
    SCOPED(summary_free) struct folder_summary summary = {0};
    SCOPED(folder_free) struct folder folder = {0};
    struct head now;
    text_print(summary.name, NAME_SIZE, "%s", name);
    TRY(summary_refresh(series->store, &summary, &folder, call));
    TRY(series_head(series, name, &now, call));
    const struct save *head = summary_head(&summary);
    *holds = head && !head->marked && commit_id_compare(&head->id, &now.id) == 0;
    return *holds ? base_is_safe(series, &now, holds, call) : S3CKPT_OK;
}

/*
 * Waits for a deleter that has marked the checkpoint. It either sees the pin and backs off, or is already
 * past that point.
 */
static s3ckpt_status await_deleter(struct series *series, const char *name, const struct call *call)
{
    double deadline = clock_now() + MIN(DELETER_WAIT_SECONDS, series->timeout_seconds);
    for (;;) {
        bool holds;
        TRY(pin_holds(series, name, &holds, call));
        if (holds)
            return S3CKPT_OK;
        /* The pin stays, since it may also be that of another caller, who was told that it holds. */
        if (clock_now() >= deadline)
            return fail(
                call->error, S3CKPT_IN_DOUBT,
                "%s/%s is pinned, but a deleter marked it first and may still delete it; pin it again to "
                "find out. The mark of a deleter that died expires after an hour",
                series->store->url, name);
        TRY(cancel_sleep(call->cancel, POLL_SECONDS, call->error));
    }
}

s3ckpt_status s3ckpt_pin(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call = {.cancel = &cancel, .error = error};
    char folder[NAME_SIZE];
    struct head head;
    TRY(root_enter(root, &cancel, error));
    struct series *series = &root->series;
    TRY(series_folder_name(series, step, name, folder, error));
    TRY(series_head(series, folder, &head, &call));
    TRY(store_put_bytes(series->store, key_pin(folder).text, "", 0, &call));
    s3ckpt_status status = await_deleter(series, folder, &call);
    if (status != S3CKPT_NOT_FOUND)
        return status;
    TRY(store_remove_key(series->store, key_pin(folder).text, &call));
    return fail(error, S3CKPT_NOT_FOUND, "%s/%s was deleted before it could be pinned", series->store->url,
                folder);
}

s3ckpt_status s3ckpt_unpin(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call = {.cancel = &cancel, .error = error};
    char folder_name[NAME_SIZE];
    TRY(root_enter(root, &cancel, error));
    struct series *series = &root->series;
    TRY(series_folder_name(series, step, name, folder_name, error));
    SCOPED(folder_free) struct folder folder = {0};
    struct head head;
    TRY(folder_list(series->store, folder_name, &folder, &call));
    return folder_is_pinned(&folder) ? store_remove_key(series->store, key_pin(folder_name).text, &call)
                                     : series_head(series, folder_name, &head, &call);
}
