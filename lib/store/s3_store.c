#include "store/s3_store.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "codec/crc32c.h"
#include "s3/s3.h"
#include "s3/text.h"

struct s3_store {
    struct store store;
    struct s3_client *client;
    struct buffer url;
    char prefix[S3_MAX_KEY + 1]; /* The prefix is empty, or ends in "/". */
    atomic_bool unshadowed;      /* A listing has shown that no object has the root's own name. */
};

struct full_key {
    char text[S3_MAX_KEY + 1];
};

static struct s3_store *self(struct store *store)
{
    return CONTAINER_OF(store, struct s3_store, store);
}

static s3ckpt_status resolve_prefix(struct store *store, const char *prefix, struct full_key *full,
                                    const struct call *call)
{
    if (!text_print(full->text, sizeof full->text, "%s%s", self(store)->prefix, prefix))
        return fail(call->error, S3CKPT_INVALID,
                    "%s/%s is longer than the %d bytes that S3 allows; shorten the root", store->url, prefix,
                    S3_MAX_KEY);
    return S3CKPT_OK;
}

static s3ckpt_status resolve(struct store *store, const char *key, struct full_key *full,
                             const struct call *call)
{
    /* At the top of a bucket, an empty key would address the bucket itself. */
    if (!*key)
        return fail(call->error, S3CKPT_INVALID, "an object in %s needs a key", store->url);
    return resolve_prefix(store, key, full, call);
}

static struct s3_body body_of(const struct store_body *body, const char *label)
{
    return (struct s3_body){body->spans, body->span_count, body->size, body->crc32c,
                            crc32c,      body->bulk,       label};
}

static s3ckpt_status put_labelled(struct store *store, const char *key, const char *label,
                                  const struct store_body *body, const struct call *call)
{
    struct full_key full;
    TRY(resolve(store, key, &full, call));
    struct s3_body bytes = body_of(body, label);
    return s3_put(self(store)->client, full.text, &bytes, call);
}

static s3ckpt_status put(struct store *store, const char *key, const struct store_body *body,
                         const struct call *call)
{
    return put_labelled(store, key, NULL, body, call);
}

static s3ckpt_status has_label(struct store *store, const char *key, const char *label, bool *has,
                               const struct call *call)
{
    struct full_key full;
    TRY(resolve(store, key, &full, call));
    return s3_has_label(self(store)->client, full.text, label, has, call);
}

static s3ckpt_status get(struct store *store, const char *key, uint64_t offset, uint64_t size,
                         store_sink *sink, void *user, const struct call *call)
{
    struct full_key full;
    TRY(resolve(store, key, &full, call));
    return s3_get(self(store)->client, full.text, offset, size, sink, user, call);
}

static s3ckpt_status load(struct store *store, const char *key, size_t limit, struct buffer *content,
                          const struct call *call)
{
    struct full_key full;
    TRY(resolve(store, key, &full, call));
    return s3_load(self(store)->client, full.text, limit, crc32c, content, call);
}

struct relay {
    size_t prefix_length;
    store_visitor *visit;
    void *user;
    bool any;
};

static s3ckpt_status relay_item(void *user, const struct s3_item *item, s3ckpt_error *error)
{
    struct relay *relay = user;
    relay->any = true;
    const char *key = item->key + relay->prefix_length;
    /* Consoles and mounts make an empty object to stand for a folder. */
    if (!*key || (!item->folder && !item->upload_id && !item->size && text_ends(key, "/")))
        return S3CKPT_OK;
    return relay->visit(relay->user,
                        &(struct store_item){.key = key,
                                             .folder = item->folder,
                                             .size = item->size,
                                             .modified_ms = item->modified_ms,
                                             .upload_id = item->upload_id},
                        error);
}

static s3ckpt_status refuse_namesake(void *user, const struct s3_item *item, s3ckpt_error *error)
{
    const struct s3_store *store = user;
    if (item->folder || strlen(item->key) + 1 != strlen(store->prefix))
        return S3CKPT_OK;
    return fail(error, S3CKPT_INVALID,
                "%s is an object, not a folder, and some stores hide whatever lies under one. Delete it, or "
                "choose another root.",
                store->store.url);
}

/* MinIO lists "run/" as empty while there is an object "run", which must not pass for "no checkpoints". */
static s3ckpt_status confirm_empty(struct s3_store *store, const struct call *call)
{
    if (!*store->prefix || store->unshadowed)
        return S3CKPT_OK;
    struct full_key name;
    text_print(name.text, sizeof name.text, "%.*s", (int)strlen(store->prefix) - 1, store->prefix);
    s3ckpt_error error;
    s3ckpt_status status = s3_list(store->client, name.text, true, refuse_namesake, store,
                                   &(struct call){call->cancel, call->traffic, &error});
    if (status != S3CKPT_OK && status != S3CKPT_DENIED)
        return error_copy(call->error, &error);
    store->unshadowed = true;
    return S3CKPT_OK;
}

static s3ckpt_status list(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                          void *user, const struct call *call)
{
    struct full_key full;
    TRY(resolve_prefix(store, prefix, &full, call));
    struct relay relay = {strlen(self(store)->prefix), visit, user, false};
    TRY(s3_list(self(store)->client, full.text, shallow, relay_item, &relay, call));
    return relay.any || strchr(prefix, '/') ? S3CKPT_OK : confirm_empty(self(store), call);
}

static s3ckpt_status remove_keys(struct store *store, const char *const *keys, size_t count,
                                 const struct call *call)
{
    ARRAY(char *) names = {0};
    s3ckpt_status status = array_reserve(&names, count) ? S3CKPT_OK : fail_memory(call->error);
    for (size_t i = 0; i < count && status == S3CKPT_OK; i++) {
        struct full_key full;
        status = resolve(store, keys[i], &full, call);
        if (status == S3CKPT_OK && !(names.items[names.count++] = strdup(full.text)))
            status = fail_memory(call->error);
    }
    if (status == S3CKPT_OK)
        status = s3_delete(self(store)->client, (const char *const *)names.items, count, call);
    for (size_t i = 0; i < names.count; i++)
        free(names.items[i]);
    free((void *)names.items);
    return status;
}

/* A struct store_upload of this store is a struct s3_upload. */
static s3ckpt_status upload_begin(struct store *store, const char *key, uint64_t part_size,
                                  struct store_upload **upload, const struct call *call)
{
    (void)part_size;
    struct full_key full;
    struct s3_upload *begun;
    *upload = NULL;
    TRY(resolve(store, key, &full, call));
    TRY(s3_upload_begin(self(store)->client, full.text, &begun, call));
    *upload = (struct store_upload *)begun;
    return S3CKPT_OK;
}

static s3ckpt_status upload_resume(struct store *store, const char *key, const char *label, bool copied,
                                   struct buffer *id, struct store_upload **upload, const struct call *call)
{
    struct full_key full;
    struct s3_upload *resumed;
    TRY(resolve(store, key, &full, call));
    TRY(s3_upload_resume(self(store)->client, full.text, label, copied, id, &resumed, call));
    *upload = (struct store_upload *)resumed;
    return S3CKPT_OK;
}

static bool upload_has_part(struct store_upload *upload, uint32_t number, uint64_t size)
{
    return s3_upload_has_part((struct s3_upload *)upload, number, size);
}

static s3ckpt_status upload_part(struct store_upload *upload, uint32_t number, const struct store_body *body,
                                 const struct call *call)
{
    struct s3_body bytes = body_of(body, NULL);
    return s3_upload_part((struct s3_upload *)upload, number, &bytes, call);
}

static bool shares_server(struct store *store, struct store *other)
{
    return s3_shares_endpoint(self(store)->client, self(other)->client);
}

static s3ckpt_status upload_copy(struct store_upload *upload, uint32_t number,
                                 const struct store_range *range, const struct call *call)
{
    struct full_key full;
    TRY(resolve(range->store, range->key, &full, call));
    return s3_upload_copy((struct s3_upload *)upload, number, self(range->store)->client, full.text,
                          range->offset, range->size, call);
}

static s3ckpt_status upload_complete(struct store_upload *upload, const struct call *call)
{
    return s3_upload_complete((struct s3_upload *)upload, call);
}

static void upload_end(struct store_upload *upload)
{
    s3_upload_end((struct s3_upload *)upload);
}

static s3ckpt_status list_uploads(struct store *store, const char *prefix, store_visitor *visit, void *user,
                                  const struct call *call)
{
    struct full_key full;
    TRY(resolve_prefix(store, prefix, &full, call));
    struct relay relay = {strlen(self(store)->prefix), visit, user, false};
    return s3_list_uploads(self(store)->client, full.text, relay_item, &relay, call);
}

static s3ckpt_status date_upload(struct store *store, const char *key, const char *upload_id,
                                 int64_t *modified_ms, const struct call *call)
{
    struct full_key full;
    TRY(resolve(store, key, &full, call));
    return s3_date_upload(self(store)->client, full.text, upload_id, modified_ms, call);
}

static s3ckpt_status abort_upload(struct store *store, const char *key, const char *upload_id,
                                  const struct call *call)
{
    struct full_key full;
    TRY(resolve(store, key, &full, call));
    return s3_abort(self(store)->client, full.text, upload_id, call);
}

static int64_t now_ms(struct store *store)
{
    return s3_now_ms(self(store)->client);
}

static bool keeps_versions(struct store *store, const struct call *call)
{
    bool enabled;
    s3ckpt_error error;
    if (s3_versioning(self(store)->client, &enabled, &(struct call){call->cancel, call->traffic, &error}) ==
        S3CKPT_OK)
        return enabled;
    error_copy(call->error, &error);
    return false;
}

static double latency_seconds(struct store *store)
{
    return s3_latency_seconds(self(store)->client);
}

static unsigned useful_connections(struct store *store, bool writing)
{
    return s3_useful_connections(self(store)->client, writing);
}

static void limit_writes(struct store *store, double per_second)
{
    s3_limit_writes(self(store)->client, per_second);
}

static s3ckpt_status authenticate(struct store *store, const struct call *call)
{
    return s3_authenticate(self(store)->client, call);
}

static void describe(struct store *store, struct store_facts *facts)
{
    struct s3_facts s3;
    s3_describe(self(store)->client, &s3);
    *facts = (struct store_facts){.credentials_lapse = s3.credentials_lapse, .sends_md5 = s3.sends_md5};
    text_print(facts->credentials, sizeof facts->credentials, "%s", s3.credentials);
    text_print(facts->endpoint, sizeof facts->endpoint, "%s, region %s, %s addressing", s3.endpoint,
               s3.region, s3.virtual_hosted ? "virtual-hosted" : "path");
}

static void close_store(struct store *store)
{
    s3_close(self(store)->client);
    buffer_free(&self(store)->url);
    free(self(store));
}

static const struct store_ops OPS = {.put = put,
                                     .get = get,
                                     .load = load,
                                     .list = list,
                                     .remove = remove_keys,
                                     .upload_begin = upload_begin,
                                     .upload_part = upload_part,
                                     .upload_complete = upload_complete,
                                     .upload_end = upload_end,
                                     .list_uploads = list_uploads,
                                     .abort_upload = abort_upload,
                                     .now_ms = now_ms,
                                     .keeps_versions = keeps_versions,
                                     .close = close_store,
                                     .latency_seconds = latency_seconds,
                                     .useful_connections = useful_connections,
                                     .limit_writes = limit_writes,
                                     .put_labelled = put_labelled,
                                     .has_label = has_label,
                                     .upload_resume = upload_resume,
                                     .upload_has_part = upload_has_part,
                                     .shares_server = shares_server,
                                     .upload_copy = upload_copy,
                                     .authenticate = authenticate,
                                     .describe = describe,
                                     .date_upload = date_upload};

/* Drops doubled and trailing slashes, and refuses "." and "..". Stores disagree on what these mean. */
static s3ckpt_status parse_prefix(struct s3_store *store, const char *path, s3ckpt_error *error)
{
    if (text_has_control(path))
        return fail(error, S3CKPT_INVALID,
                    "the root holds a control character, such as a line end; remove it");
    for (size_t used = 0, length; *(path += strspn(path, "/")); path += length, used += length + 1) {
        length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length)
            return fail(error, S3CKPT_INVALID, "an s3:// root cannot have \".\" or \"..\" in its path");
        if (length > S3_MAX_KEY ||
            !text_print(store->prefix + used, sizeof store->prefix - used, "%.*s/", (int)length, path))
            return fail(error, S3CKPT_INVALID, "the root is longer than the %d bytes that S3 allows",
                        S3_MAX_KEY);
    }
    return S3CKPT_OK;
}

static s3ckpt_status set_up(struct s3_store *store, const char *location, const s3ckpt_s3_options *options,
                            struct log *log, s3ckpt_error *error)
{
    char bucket[S3_MAX_KEY];
    size_t length = strcspn(location, "/");
    text_print(bucket, sizeof bucket, "%.*s", (int)MIN(length, sizeof bucket), location);
    TRY(parse_prefix(store, location + length, error));
    TRY(s3_open(&store->client, bucket, options, log, error));
    buffer_print(&store->url, "s3://%s/%s", bucket, store->prefix);
    if (store->url.failed)
        return fail_memory(error);
    buffer_truncate(&store->url, store->url.size - 1);
    store->store = (struct store){.ops = &OPS, .url = store->url.data};
    return S3CKPT_OK;
}

s3ckpt_status s3_store_open(struct store **store, const char *location, const s3ckpt_s3_options *options,
                            struct log *log, s3ckpt_error *error)
{
    struct s3_store *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory(error);
    s3ckpt_status status = set_up(made, location, options, log, error);
    if (status == S3CKPT_OK)
        *store = &made->store;
    else
        close_store(&made->store);
    return status;
}

struct s3_client *s3_store_client(struct store *store)
{
    return self(store)->client;
}
