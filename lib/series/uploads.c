#include "series/uploads.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

struct listed_upload {
    char *key, *id;
    int64_t modified_ms;
    bool gone;
};

struct upload_listing {
    struct store *store;
    ARRAY(struct listed_upload) uploads;
};

static s3ckpt_status keep_upload(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct upload_listing *listing = user;
    struct listed_upload upload = {strdup(item->key), strdup(item->upload_id), item->modified_ms, false};
    if (upload.key && upload.id && array_push(&listing->uploads, upload))
        return S3CKPT_OK;
    free(upload.key);
    free(upload.id);
    return fail_memory(error);
}

static s3ckpt_status date_one(void *user, size_t index, const struct call *call)
{
    const struct upload_listing *listing = user;
    struct listed_upload *upload = &listing->uploads.items[index];
    s3ckpt_status status =
        listing->store->ops->date_upload(listing->store, upload->key, upload->id, &upload->modified_ms, call);
    upload->gone = status == S3CKPT_NOT_FOUND;
    return upload->gone ? S3CKPT_OK : status;
}

s3ckpt_status uploads_list(struct series *series, const char *prefix, store_visitor *visit, void *user,
                           const struct call *call)
{
    struct store *store = series->store;
    if (!store->ops->date_upload)
        return store->ops->list_uploads(store, prefix, visit, user, call);
    struct upload_listing listing = {.store = store};
    s3ckpt_status status = store->ops->list_uploads(store, prefix, keep_upload, &listing, call);
    if (!status)
        status = workers_each(series->network, listing.uploads.count, date_one, &listing, call);
    for (size_t i = 0; i < listing.uploads.count; i++) {
        struct listed_upload *upload = &listing.uploads.items[i];
        struct store_item item = {
            .key = upload->key, .modified_ms = upload->modified_ms, .upload_id = upload->id};
        if (!status && !upload->gone)
            status = visit(user, &item, call->error);
        free(upload->key);
        free(upload->id);
    }
    free(listing.uploads.items);
    return status;
}
