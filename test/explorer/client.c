/* The library's store interface, over the simulated network and bucket. Every root that is opened gets it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "store/store.h"
#include "test/explorer/dice.h"
#include "test/explorer/history.h"
#include "test/explorer/network.h"
#include "test/explorer/scheduler.h"
#include "test/explorer/wrap.h"

struct client {
    struct store store;
    bool answered; /* a reply has shown the store's time */
    bool garbled;  /* only one reply is ever garbled, so reading again must mend it */
};

static s3ckpt_status answered(struct store *store, s3ckpt_status status)
{
    CONTAINER_OF(store, struct client, store)->answered |= !status;
    return status;
}

static const char *lasting(const char *text)
{
    size_t size = strlen(text) + 1;
    return memcpy(history_allocate(size), text, size);
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* ---- Writing ---- */

static s3ckpt_status check_room(size_t size, s3ckpt_error *error)
{
    if (bucket_has_room(size))
        return S3CKPT_OK;
    bucket.full_at = scheduler_now();
    error_set(error, S3CKPT_IO_ERROR, "the store is full");
    if (error)
        error->system_error = ENOSPC;
    return S3CKPT_IO_ERROR;
}

static void flatten(const struct store_body *body, char *to)
{
    for (size_t i = 0; i < body->span_count; to += body->spans[i++].iov_len)
        if (body->spans[i].iov_len)
            memcpy(to, body->spans[i].iov_base, body->spans[i].iov_len);
}

struct put {
    const char *key;
    size_t size;
    char data[];
};

static s3ckpt_status land_put(void *request, const struct sender *sender, bool partly, s3ckpt_error *error)
{
    const struct put *put = request;
    TRY(check_room(put->size, error));
    if (!partly)
        bucket_put(put->key, put->data, put->size, sender);
    return S3CKPT_OK;
}

static s3ckpt_status put(struct store *store, const char *key, const struct store_body *body,
                         const struct call *call)
{
    struct put *request = history_allocate(sizeof *request + body->size + 1);
    request->key = lasting(key);
    request->size = body->size;
    flatten(body, request->data);
    return answered(store, network_write("put", key, land_put, request, call));
}

struct removal {
    size_t count;
    const char *keys[];
};

static s3ckpt_status land_removal(void *request, const struct sender *sender, bool partly,
                                  s3ckpt_error *error)
{
    const struct removal *removal = request;
    if (bucket.denies_deletes)
        return fail(error, S3CKPT_DENIED, "deletes are denied");
    size_t first = (size_t)dice_below((int)removal->count);
    for (size_t i = 0; i < removal->count; i++)
        if (!partly || dice_chance(0.5))
            bucket_delete(removal->keys[(first + i) % removal->count], sender);
    return S3CKPT_OK;
}

static s3ckpt_status remove_keys(struct store *store, const char *const *keys, size_t count,
                                 const struct call *call)
{
    if (!count)
        return S3CKPT_OK;
    struct removal *request = history_allocate(sizeof *request + count * sizeof(char *));
    for (; request->count < count; request->count++)
        request->keys[request->count] = lasting(keys[request->count]);
    return answered(store, network_write("delete", keys[0], land_removal, request, call));
}

/* ---- Uploads in parts ---- */

enum { MOST_PARTS = 2 };

struct store_upload {
    const char *key;
    uint64_t part_size;
    struct open_upload *begun;
    bool completed;
    size_t size;
    char *data;
};

struct part {
    struct store_upload *upload;
    size_t size;
};

static s3ckpt_status check_open(const struct store_upload *upload, s3ckpt_error *error)
{
    return upload->begun->open ? S3CKPT_OK : fail(error, S3CKPT_IO_ERROR, "there is no such upload");
}

static s3ckpt_status land_begin(void *request, const struct sender *sender, bool partly, s3ckpt_error *error)
{
    struct store_upload *upload = request;
    struct open_upload *begun = partly ? NULL : bucket_begin_upload(upload->key);
    if (!sender->late)
        upload->begun = begun;
    return S3CKPT_OK;
}

static s3ckpt_status upload_begin(struct store *store, const char *key, uint64_t part_size,
                                  struct store_upload **out, const struct call *call)
{
    struct store_upload *upload = NEW(struct store_upload);
    *upload = (struct store_upload){
        .key = lasting(key), .part_size = part_size, .data = history_allocate(MOST_PARTS * part_size + 1)};
    TRY(network_write("begin", key, land_begin, upload, call));
    *out = upload;
    return S3CKPT_OK;
}

static s3ckpt_status land_part(void *request, const struct sender *sender, bool partly, s3ckpt_error *error)
{
    const struct part *part = request;
    TRY(check_open(part->upload, error));
    TRY(check_room(part->size, error));
    if (!partly)
        bucket_grow_upload(part->upload->begun, part->size);
    return S3CKPT_OK;
}

static s3ckpt_status upload_part(struct store_upload *upload, uint32_t number, const struct store_body *body,
                                 const struct call *call)
{
    if (number > MOST_PARTS)
        abort();
    struct part *part = NEW(struct part);
    *part = (struct part){upload, body->size};
    flatten(body, upload->data + (number - 1) * upload->part_size);
    upload->size += body->size;
    return network_write("part of", upload->key, land_part, part, call);
}

/* The real client finds out when an earlier try of its own completed the upload. */
static s3ckpt_status land_complete(void *request, const struct sender *sender, bool partly,
                                   s3ckpt_error *error)
{
    struct store_upload *upload = request;
    if (partly || upload->completed)
        return S3CKPT_OK;
    TRY(check_open(upload, error));
    upload->completed = true;
    bucket_close_upload(upload->begun);
    bucket_put(upload->key, upload->data, upload->size, sender);
    return S3CKPT_OK;
}

static s3ckpt_status upload_complete(struct store_upload *upload, const struct call *call)
{
    return network_write("complete", upload->key, land_complete, upload, call);
}

static s3ckpt_status land_abort(void *request, const struct sender *sender, bool partly, s3ckpt_error *error)
{
    if (!partly)
        bucket_close_upload(request);
    return S3CKPT_OK;
}

static void upload_end(struct store_upload *upload)
{
    if (!upload->completed)
        network_write("abort", upload->key, land_abort, upload->begun, &(struct call){0});
}

static s3ckpt_status abort_upload(struct store *store, const char *key, const char *id,
                                  const struct call *call)
{
    return network_write("abort", key, land_abort, bucket.uploads.items[strtoul(id, NULL, 10)], call);
}

/* ---- Reading ---- */

static s3ckpt_status fetch(struct store *store, const char *key, struct object *copy, const struct call *call)
{
    TRY(network_send_read("get", key, call));
    const struct object *object = bucket_find(key);
    *copy = object ? *object : (struct object){0};
    TRY(answered(store, network_await_reply(key, call)));
    struct client *client = CONTAINER_OF(store, struct client, store);
    if (copy->present && copy->size && !client->garbled && network_garbles(key)) {
        client->garbled = true;
        bucket_flip_bit(copy);
    }
    return copy->present ? S3CKPT_OK : fail(call->error, S3CKPT_NOT_FOUND, "%s is not there", key);
}

static s3ckpt_status get(struct store *store, const char *key, uint64_t offset, uint64_t size,
                         store_sink *sink, void *user, const struct call *call)
{
    struct object object;
    TRY(fetch(store, key, &object, call));
    if (offset + size > object.size)
        return fail(call->error, S3CKPT_DAMAGED, "%s is too short", key);
    return sink(user, object.data + offset, size, call->error);
}

static s3ckpt_status load(struct store *store, const char *key, size_t limit, struct buffer *buffer,
                          const struct call *call)
{
    struct object object;
    TRY(fetch(store, key, &object, call));
    if (object.size > limit)
        return fail(call->error, S3CKPT_DAMAGED, "%s is too long", key);
    buffer_truncate(buffer, 0);
    buffer_append(buffer, object.data, object.size);
    return S3CKPT_OK;
}

typedef ARRAY(struct store_item) item_list;

static void add_item(item_list *items, struct store_item item)
{
    if (!array_push(items, item))
        abort();
}

/* Adds what follows the items so far, in the order of the keys. False if it left some for another page. */
static bool add_page(item_list *items, const char *prefix, bool shallow, bool may_stop)
{
    const char *after = items->count ? items->items[items->count - 1].key : "";
    for (size_t i = bucket_seek(prefix); i < bucket.objects.count; i++) {
        const struct object *object = bucket.objects.items[i];
        const struct store_item *last = items->count ? &items->items[items->count - 1] : NULL;
        if (!starts_with(object->key, prefix))
            break;
        if (!object->present || strcmp(object->key, after) <= 0 ||
            (last && last->folder && starts_with(object->key, last->key)))
            continue;
        if (last && may_stop && dice_chance(0.3))
            return false;
        const char *slash = shallow ? strchr(object->key + strlen(prefix), '/') : NULL;
        size_t length = slash ? (size_t)(slash - object->key) + 1 : 0;
        if (slash)
            add_item(items,
                     (struct store_item){.key = memcpy(history_allocate(length + 1), object->key, length),
                                         .folder = true});
        else
            add_item(items, (struct store_item){.key = object->key,
                                                .size = object->size,
                                                .modified_ms = object->modified_ms});
    }
    return true;
}

/* A listing that fails has still shown its earlier pages. */
static s3ckpt_status hand_over(item_list *items, s3ckpt_status status, store_visitor *visit, void *user,
                               const struct call *call)
{
    bool backwards = dice_chance(0.5);
    s3ckpt_status visited = S3CKPT_OK;
    for (size_t i = 0; i < items->count && !visited; i++)
        visited = visit(user, &items->items[backwards ? items->count - 1 - i : i], call->error);
    free(items->items);
    return visited ? visited : status;
}

static s3ckpt_status list(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                          void *user, const struct call *call)
{
    item_list items = {0};
    s3ckpt_status status = S3CKPT_OK;
    for (bool done = false; !done && !status;) {
        status = network_send_read("list", prefix, call);
        if (status)
            break;
        done = add_page(&items, prefix, shallow, history.conditions.paged);
        status = answered(store, network_await_reply(prefix, call));
    }
    return hand_over(&items, status, visit, user, call);
}

static s3ckpt_status list_uploads(struct store *store, const char *prefix, store_visitor *visit, void *user,
                                  const struct call *call)
{
    item_list items = {0};
    TRY(network_send_read("list uploads", prefix, call));
    for (size_t i = 0; i < bucket.uploads.count; i++) {
        const struct open_upload *upload = bucket.uploads.items[i];
        if (upload->open && starts_with(upload->key, prefix))
            add_item(&items, (struct store_item){.key = upload->key,
                                                 .size = upload->size,
                                                 .modified_ms = upload->modified_ms,
                                                 .upload_id = upload->id});
    }
    return hand_over(&items, answered(store, network_await_reply(prefix, call)), visit, user, call);
}

/* A reply's date has whole seconds, so it corrects a wrong clock only to within one. */
static int64_t now_ms(struct store *store)
{
    int64_t error_ms = (int64_t)(fiber_process()->clock_error * 1000);
    if (CONTAINER_OF(store, struct client, store)->answered && !history.conditions.silent_clock)
        error_ms = MAX(MIN(error_ms, 999), -999);
    return scheduler_wall_ms() + error_ms;
}

static bool keeps_versions(struct store *store, const struct call *call)
{
    return false;
}

/* Having this makes it a remote store, from which restores read ahead. */
static void describe(struct store *store, struct store_facts *facts)
{
    (void)store;
    *facts = (struct store_facts){.endpoint = "the explorer's bucket"};
}

static void close_store(struct store *store)
{
    free(CONTAINER_OF(store, struct client, store));
}

WRAP(s3ckpt_status, store_open, struct store **store, const char *url, const s3ckpt_s3_options *options,
     struct log *log, s3ckpt_error *error)
{
    static const struct store_ops ops = {.put = put,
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
                                         .describe = describe};
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return fail_memory(error);
    client->store = (struct store){.ops = &ops, .url = lasting(url)};
    *store = &client->store;
    return S3CKPT_OK;
}
