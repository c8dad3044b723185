#include "retain/unmarked.h"

#include <string.h>

#include "base/clock.h"
#include "format/limits.h"

/* What follows the delete is carried through even if the caller has cancelled. */
#define FOLLOW_UP_SECONDS 30.0
#define PUT_BACK_PAUSE_SECONDS 0.5

struct removal {
    struct store *store;
    const char *name;
    const struct save *save;
    struct key key;
    struct buffer manifest;
    struct folder folder;
};

/* False once another deleter has begun on the objects, or a new checkpoint has taken the name. */
static bool is_intact(const struct removal *removal)
{
    uint64_t fingerprint = 0;
    for (size_t i = 0; i < removal->folder.objects.count; i++) {
        const struct folder_object *object = &removal->folder.objects.items[i];
        if (object->kind == KEY_OBJECT && strcmp(object->id.save, removal->save->id.save) == 0)
            fingerprint += object_fingerprint(object->key, object->size);
    }
    const struct folder_object *head = folder_head(&removal->folder);
    return fingerprint == removal->save->fingerprint && (!head || strcmp(head->key, removal->key.text) == 0);
}

static s3ckpt_status put_back(struct removal *removal, const struct call *call)
{
    struct store *store = removal->store;
    s3ckpt_status status;
    do
        status =
            store_put_bytes(store, removal->key.text, removal->manifest.data, removal->manifest.size, call);
    while (status && store_is_full(call->error) &&
           cancel_sleep(call->cancel, PUT_BACK_PAUSE_SECONDS, NULL) == S3CKPT_OK);
    if (status) {
        error_prepend(call->error,
                      "%s may have been pinned as it was being deleted from a full store, and its manifest "
                      "could not be put back: ",
                      removal->name);
        return status;
    }
    TRY(folder_list(store, removal->name, &removal->folder, call));
    return is_intact(removal) ? S3CKPT_OK
                              : store->ops->remove(store, (const char *const[]){removal->key.text}, 1, call);
}

static s3ckpt_status delete_and_look(struct removal *removal, bool *pinned, const struct call *call)
{
    struct store *store = removal->store;
    s3ckpt_status status =
        store->ops->load(store, removal->key.text, LIMIT_MANIFEST, &removal->manifest, call);
    bool copied = !status;
    if (status != S3CKPT_NOT_FOUND && status != S3CKPT_DAMAGED)
        TRY(status);
    /* A delete that fails may have landed, so the pin is looked for either way. */
    status = store->ops->remove(store, (const char *const[]){removal->key.text}, 1, call);

    struct cancel cancel = {.deadline = clock_now() + FOLLOW_UP_SECONDS};
    struct call follow_up = {&cancel, call->traffic, call->error};
    s3ckpt_status listed = folder_list(store, removal->name, &removal->folder, &follow_up);
    *pinned = !listed && folder_find(&removal->folder, key_pin(removal->name).text);
    if (copied && (listed || (*pinned && is_intact(removal))))
        TRY(put_back(removal, &follow_up));
    TRY(listed);
    return status;
}

s3ckpt_status unmarked_delete_manifest(struct store *store, const struct slot *slot, bool *pinned,
                                       const struct call *call)
{
    struct removal removal = {.store = store, .name = slot->name, .save = slot_head(slot)};
    removal.key = key_manifest(slot->name, &removal.save->id);
    *pinned = false;
    s3ckpt_status status = delete_and_look(&removal, pinned, call);
    buffer_free(&removal.manifest);
    folder_free(&removal.folder);
    return status;
}
