#include "store/upload.h"

#include <stdlib.h>
#include <string.h>

struct upload {
    struct store *store;
    uint64_t part_size;
    pthread_mutex_t lock; /* The lock guards the next two members, and is held while the upload begins. */
    struct store_upload *multipart;
    s3ckpt_error begin_error;
    char key[];
};

struct upload *upload_new(struct store *store, const char *key, uint64_t part_size)
{
    size_t key_size = strlen(key) + 1;
    struct upload *upload = malloc(sizeof *upload + key_size);
    if (upload) {
        *upload = (struct upload){.store = store, .part_size = part_size, .lock = PTHREAD_MUTEX_INITIALIZER};
        memcpy(upload->key, key, key_size);
    }
    return upload;
}

static s3ckpt_status begin_once(struct upload *upload, const struct call *call)
{
    pthread_mutex_lock(&upload->lock);
    if (!upload->multipart && upload->begin_error.status == S3CKPT_OK)
        upload->begin_error.status = upload->store->ops->upload_begin(
            upload->store, upload->key, upload->part_size, &upload->multipart,
            &(struct call){call->cancel, call->traffic, &upload->begin_error});
    s3ckpt_status status = upload->begin_error.status;
    pthread_mutex_unlock(&upload->lock);
    return status == S3CKPT_OK ? status : error_copy(call->error, &upload->begin_error);
}

s3ckpt_status upload_send(struct upload *upload, uint32_t number, bool last, const struct store_body *body,
                          const struct call *call)
{
    TRY(cancel_check(call->cancel, call->error));
    if (number == 1 && last)
        return upload->store->ops->put(upload->store, upload->key, body, call);
    TRY(begin_once(upload, call));
    return upload->store->ops->upload_part(upload->multipart, number, body, call);
}

s3ckpt_status upload_complete(struct upload *upload, const struct call *call)
{
    return upload->multipart ? upload->store->ops->upload_complete(upload->multipart, call) : S3CKPT_OK;
}

void upload_end(struct upload *upload)
{
    if (!upload)
        return;
    if (upload->multipart)
        upload->store->ops->upload_end(upload->multipart);
    pthread_mutex_destroy(&upload->lock);
    free(upload);
}
