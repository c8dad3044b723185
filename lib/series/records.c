#include "series/records.h"

#include "format/limits.h"

s3ckpt_status record_blame(const struct store *store, const char *key, s3ckpt_status status,
                           s3ckpt_error *error)
{
    if (!error)
        return status;
    error_prepend(error, "%s/%s %s: ", store->url, key,
                  status == S3CKPT_DAMAGED ? "is damaged" : "cannot be read");
    text_print(error->key, sizeof error->key, "%s", key);
    return status;
}

s3ckpt_status record_fetch(struct store *store, const char *key, uint64_t offset, uint64_t size,
                           record_check *accept, void *user, const struct call *call)
{
    SCOPED(buffer_free) struct buffer stored = {0};
    s3ckpt_status status = S3CKPT_DAMAGED;
    for (int attempt = 0; attempt < FETCH_ATTEMPTS && status == S3CKPT_DAMAGED; attempt++) {
        buffer_truncate(&stored, 0);
        TRY(size ? store->ops->get(store, key, offset, size, store_append, &stored, call)
                 : store->ops->load(store, key, LIMIT_MANIFEST, &stored, call));
        status = accept(user, &stored, call->error);
        if (status) {
            record_blame(store, key, status, call->error);
            store_forget(store);
        }
    }
    return status;
}

static s3ckpt_status accept_manifest(void *user, const struct buffer *stored, s3ckpt_error *error)
{
    return manifest_parse(buffer_text(stored), stored->size, user, error);
}

s3ckpt_status manifest_load(struct store *store, const char *name, const struct commit_id *id,
                            struct manifest *manifest, const struct call *call)
{
    struct key key = key_manifest(name, id);
    *manifest = (struct manifest){0};
    TRY(record_fetch(store, key.text, 0, 0, accept_manifest, manifest, call));
    if (commit_id_compare(id, &manifest->id) != 0 || id->timeline != manifest->id.timeline)
        return record_blame(store, key.text, fail(call->error, S3CKPT_DAMAGED, "it belongs to another save"),
                            call->error);
    return S3CKPT_OK;
}

struct catalog_request {
    const struct manifest *manifest;
    struct catalog *catalog;
};

static s3ckpt_status accept_catalog(void *user, const struct buffer *stored, s3ckpt_error *error)
{
    const struct catalog_request *request = user;
    catalog_free(request->catalog);
    TRY(catalog_parse(stored->data, request->manifest->catalog, request->catalog, error));
    size_t writers = request->catalog->writers.count, ranks = (size_t)request->manifest->world_size;
    return writers == ranks || writers == ranks + 1 ? S3CKPT_OK : fail_malformed(error);
}

s3ckpt_status catalog_load(struct store *store, const char *name, const struct manifest *manifest,
                           struct catalog *catalog, const struct call *call)
{
    struct catalog_request request = {manifest, catalog};
    *catalog = (struct catalog){0};
    return record_fetch(store, key_catalog(name, manifest->id.save, manifest->catalog_nonce).text, 0,
                        manifest->catalog.size, accept_catalog, &request, call);
}
