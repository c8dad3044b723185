#include "retain/unmarked.h"

#include <string.h>

#include "format/limits.h"
#include "store/deletion.h"

/* The requests after the delete get this long, even if the caller has cancelled. */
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

/* Returns false once another deleter has begun on the objects, or a new checkpoint has taken the name. */
static bool is_intact(const struct removal *removal)
{
    uint64_t fingerprint = folder_fingerprint(&removal->folder, removal->save->id.save);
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
    return is_intact(removal) ? S3CKPT_OK : store_remove_key(store, removal->key.text, call);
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
    status = store_remove_key(store, removal->key.text, call);

    struct cancel cancel = {.deadline = clock_now() + FOLLOW_UP_SECONDS};
    struct call follow_up = {&cancel, call->traffic, call->error};
    s3ckpt_status listed = folder_list(store, removal->name, &removal->folder, &follow_up);
    *pinned = !listed && folder_is_pinned(&removal->folder);
    if (copied && (listed || (*pinned && is_intact(removal))))
        TRY(put_back(removal, &follow_up));
    TRY(listed);
    return status;
}

s3ckpt_status unmarked_delete_manifest(struct store *store, const struct folder_summary *summary,
                                       bool *pinned, const struct call *call)
{
    struct removal removal = {.store = store, .name = summary->name, .save = summary_head(summary)};
    removal.key = key_manifest(summary->name, &removal.save->id);
    *pinned = false;
    s3ckpt_status status = delete_and_look(&removal, pinned, call);
    buffer_free(&removal.manifest);
    folder_free(&removal.folder);
    return status;
}
