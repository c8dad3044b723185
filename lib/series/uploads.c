#include "series/uploads.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

struct upload_listing {
    struct store *store;
    upload_list uploads;
};

s3ckpt_status uploads_add(upload_list *uploads, const struct store_item *item, const char *save,
                          s3ckpt_error *error)
{
    struct open_upload upload = {.key = strdup(item->key),
                                 .id = strdup(item->upload_id),
                                 .size = item->size,
                                 .modified_ms = item->modified_ms};
    text_print(upload.save, SAVE_ID_SIZE, "%s", save);
    if (upload.key && upload.id && array_push(uploads, upload))
        return S3CKPT_OK;
    free(upload.key);
    free(upload.id);
    return fail_memory(error);
}

void uploads_free(upload_list *uploads)
{
    FOR_EACH (const struct open_upload, upload, *uploads) {
        free(upload->key);
        free(upload->id);
    }
    free(uploads->items);
    *uploads = (upload_list){0};
}

static s3ckpt_status keep_upload(void *user, const struct store_item *item, s3ckpt_error *error)
{
    return uploads_add(user, item, "", error);
}

static s3ckpt_status date_one(void *user, size_t index, const struct call *call)
{
    const struct upload_listing *listing = user;
    struct open_upload *upload = &listing->uploads.items[index];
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
    s3ckpt_status status = store->ops->list_uploads(store, prefix, keep_upload, &listing.uploads, call);
    if (!status)
        status = workers_each(series->network, listing.uploads.count, date_one, &listing, call);
    FOR_EACH (struct open_upload, upload, listing.uploads) {
        struct store_item item = {
            .key = upload->key, .modified_ms = upload->modified_ms, .upload_id = upload->id};
        if (!status && !upload->gone)
            status = visit(user, &item, call->error);
    }
    uploads_free(&listing.uploads);
    return status;
}
