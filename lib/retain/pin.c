#include "base/clock.h"
#include "retain/inventory.h"
#include "survey/series.h"

#define DELETER_WAIT_SECONDS 10.0
#define POLL_SECONDS 0.2

static s3ckpt_status remove_pin(struct store *store, const char *name, const struct call *call)
{
    struct key pin = key_pin(name);
    return store->ops->remove(store, (const char *const[]){pin.text}, 1, call);
}

/*
 * Looks once whether the pin holds. A listing is no snapshot, and could show the manifest from before a
 * deletion with the marks from after it, so the manifest is looked for again.
 */
static s3ckpt_status pin_holds(s3ckpt_root *root, const char *name, bool *holds, const struct call *call)
{
    struct slot slot = {0};
    struct folder folder = {0};
    struct head now;
    text_print(slot.name, NAME_SIZE, "%s", name);
    s3ckpt_status status = slot_list_folder(root->store, &slot, &folder, call);
    if (!status)
        status = series_head(root, name, &now, call);
    const struct save *head = slot_head(&slot);
    *holds = !status && head && !head->marked && commit_id_compare(&head->id, &now.id) == 0;
    folder_free(&folder);
    slot_free(&slot);
    return status;
}

/* A marked checkpoint's deleter either sees the pin and backs off, or is already past that point. */
static s3ckpt_status await_deleter(s3ckpt_root *root, const char *name, const struct call *call)
{
    double deadline = clock_now() + MIN(DELETER_WAIT_SECONDS, root->options.timeout_seconds);
    for (;;) {
        bool holds;
        TRY(pin_holds(root, name, &holds, call));
        if (holds)
            return S3CKPT_OK;
        /* The pin stays, since it may also be that of another caller, who was told that it holds. */
        if (clock_now() >= deadline)
            return fail(
                call->error, S3CKPT_IN_DOUBT,
                "%s/%s is pinned, but a deleter marked it first and may still delete it; pin it again to "
                "find out. The mark of a deleter that died expires after an hour",
                root->store->url, name);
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
    TRY(root_name(root, step, name, folder, error));
    TRY(series_head(root, folder, &head, &call));
    TRY(store_put_bytes(root->store, key_pin(folder).text, "", 0, &call));
    s3ckpt_status status = await_deleter(root, folder, &call);
    if (status != S3CKPT_NOT_FOUND)
        return status;
    TRY(remove_pin(root->store, folder, &call));
    return fail(error, S3CKPT_NOT_FOUND, "%s/%s was deleted before it could be pinned", root->store->url,
                folder);
}

s3ckpt_status s3ckpt_unpin(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call = {.cancel = &cancel, .error = error};
    char folder_name[NAME_SIZE];
    TRY(root_enter(root, &cancel, error));
    TRY(root_name(root, step, name, folder_name, error));
    struct folder folder = {0};
    struct head head;
    s3ckpt_status status = folder_list(root->store, folder_name, &folder, &call);
    if (!status)
        status = folder_find(&folder, key_pin(folder_name).text)
                     ? remove_pin(root->store, folder_name, &call)
                     : series_head(root, folder_name, &head, &call);
    folder_free(&folder);
    return status;
}
