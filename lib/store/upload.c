#include "store/upload.h"

#include <stdlib.h>
#include <string.h>

#include "s3/text.h"

#define BOOKMARK_LIMIT 4096

struct upload {
    struct store *store;
    uint64_t part_size;
    const char *label, *bookmark;
    bool copied;
    pthread_mutex_t lock; /* The lock is held while the upload begins, which sets the next four members. */
    struct store_upload *multipart;
    bool resumable;
    s3ckpt_status begin_status;
    s3ckpt_error begin_error;
    char key[]; /* The bookmark's key follows it. */
};

struct upload *upload_new(struct store *store, const char *key, uint64_t part_size)
{
    size_t key_size = strlen(key) + 1;
    struct upload *upload = malloc(sizeof *upload + 2 * key_size + strlen(UPLOAD_BOOKMARK));
    if (upload) {
        *upload = (struct upload){.store = store, .part_size = part_size, .lock = PTHREAD_MUTEX_INITIALIZER};
        memcpy(upload->key, key, key_size);
        text_print(upload->key + key_size, key_size + strlen(UPLOAD_BOOKMARK), "%s" UPLOAD_BOOKMARK, key);
        upload->bookmark = upload->key + key_size;
    }
    return upload;
}

void upload_set_label(struct upload *upload, const char *label)
{
    upload->label = label;
}

/* Finds the id in the bookmark, and whether its label is ours. The id stays empty if none can be read. */
static s3ckpt_status read_bookmark(const struct upload *upload, struct buffer *id, bool *same_label,
                                   const struct call *call)
{
    struct buffer content = {0};
    s3ckpt_error error;
    s3ckpt_status status = upload->store->ops->load(upload->store, upload->bookmark, BOOKMARK_LIMIT, &content,
                                                    &(struct call){call->cancel, call->traffic, &error});
    char *space = status == S3CKPT_OK && content.size ? strchr(content.data, ' ') : NULL;
    if (space) {
        *space = '\0';
        buffer_print(id, "%s", space + 1);
    }
    *same_label = space && upload->label && strcmp(content.data, upload->label) == 0;
    buffer_free(&content);
    if (status && status != S3CKPT_NOT_FOUND && status != S3CKPT_DENIED && status != S3CKPT_DAMAGED)
        return error_copy(call->error, &error);
    return id->failed ? fail_memory(call->error) : S3CKPT_OK;
}

static s3ckpt_status write_bookmark(const struct upload *upload, const char *id, const struct call *call)
{
    char content[BOOKMARK_LIMIT];
    if (!text_print(content, sizeof content, "%s %s", upload->label, id))
        return fail(call->error, S3CKPT_IO_ERROR, "the store gave the upload of %s too long an id",
                    upload->key);
    return store_put_bytes(upload->store, upload->bookmark, content, strlen(content), call);
}

/* A bookmark that cannot be deleted does no harm, and the next upload of the key replaces it. */
static void delete_bookmark(struct upload *upload)
{
    upload->resumable = false;
    upload->store->ops->remove(upload->store, (const char *[]){upload->bookmark}, 1,
                               BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL));
}

static void abort_by_id(const struct upload *upload, const struct buffer *id)
{
    if (id->size)
        upload->store->ops->abort_upload(upload->store, upload->key, id->data,
                                         BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL));
}

void upload_discard(struct upload *upload)
{
    struct buffer id = {0};
    bool same_label;
    if (read_bookmark(upload, &id, &same_label, BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL)) == S3CKPT_OK) {
        abort_by_id(upload, &id);
        delete_bookmark(upload);
    }
    buffer_free(&id);
}

static s3ckpt_status begin_resumable(struct upload *upload, const struct call *call)
{
    struct buffer earlier = {0}, id = {0};
    bool same_label;
    s3ckpt_status status = read_bookmark(upload, &earlier, &same_label, call);
    if (same_label)
        buffer_print(&id, "%s", buffer_text(&earlier));
    if (status == S3CKPT_OK)
        status = upload->store->ops->upload_resume(upload->store, upload->key, upload->label, upload->copied,
                                                   &id, &upload->multipart, call);
    if (status == S3CKPT_OK && strcmp(id.data, buffer_text(&earlier)) != 0) {
        abort_by_id(upload, &earlier);
        status = write_bookmark(upload, id.data, call);
        if (status != S3CKPT_OK)
            abort_by_id(upload, &id);
    }
    upload->resumable = status == S3CKPT_OK;
    buffer_free(&earlier);
    buffer_free(&id);
    return status;
}

s3ckpt_status upload_begin(struct upload *upload, const struct call *call)
{
    const struct call own = {call->cancel, call->traffic, &upload->begin_error};
    struct store *store = upload->store;
    pthread_mutex_lock(&upload->lock);
    if (!upload->multipart && upload->begin_status == S3CKPT_OK)
        upload->begin_status = upload->label ? begin_resumable(upload, &own)
                                             : store->ops->upload_begin(store, upload->key, upload->part_size,
                                                                        &upload->multipart, &own);
    s3ckpt_status status = upload->begin_status;
    pthread_mutex_unlock(&upload->lock);
    return status == S3CKPT_OK ? status : error_copy(call->error, &upload->begin_error);
}

bool upload_has_part(struct upload *upload, uint32_t number, uint64_t size)
{
    return upload->store->ops->upload_has_part(upload->multipart, number, size);
}

bool upload_is_resumable(const struct upload *upload)
{
    return upload->resumable;
}

s3ckpt_status upload_send(struct upload *upload, uint32_t number, bool last, const struct store_body *body,
                          const struct call *call)
{
    struct store *store = upload->store;
    TRY(cancel_check(call->cancel, call->error));
    if (number == 1 && last)
        return upload->label ? store->ops->put_labelled(store, upload->key, upload->label, body, call)
                             : store->ops->put(store, upload->key, body, call);
    TRY(upload_begin(upload, call));
    return store->ops->upload_part(upload->multipart, number, body, call);
}

void upload_set_copied(struct upload *upload)
{
    upload->copied = true;
}

s3ckpt_status upload_copy(struct upload *upload, uint32_t number, const struct store_range *range,
                          const struct call *call)
{
    TRY(upload_begin(upload, call));
    return upload->store->ops->upload_copy(upload->multipart, number, range, call);
}

s3ckpt_status upload_complete(struct upload *upload, const struct call *call)
{
    if (!upload->multipart)
        return S3CKPT_OK;
    s3ckpt_status status = upload->store->ops->upload_complete(upload->multipart, call);
    if (upload->resumable && status == S3CKPT_OK)
        delete_bookmark(upload);
    /* The store rejects these parts, so resuming them would fail again. */
    if (upload->resumable && call->error &&
        text_among(call->error->s3_code, "InvalidPart InvalidRequest EntityTooSmall"))
        upload_discard(upload);
    return status;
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
