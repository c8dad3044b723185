#include "shelf.h"
#include "base/fork.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/random.h"

static void require(bool condition)
{
    if (!condition)
        abort();
}

static size_t lower_bound(const shelved_list *list, const char *key)
{
    size_t low = 0, high = list->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(list->items[middle].key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct shelved *find_prefix(const shelved_list *list, const char *from, const char *prefix)
{
    size_t at = lower_bound(list, from);
    return at < list->count && !strncmp(list->items[at].key, prefix, strlen(prefix)) ? &list->items[at]
                                                                                     : NULL;
}

static struct shelved *find_exact(const shelved_list *list, const char *key)
{
    struct shelved *found = find_prefix(list, key, key);
    return found && !strcmp(found->key, key) ? found : NULL;
}

static void take_out(shelved_list *list, const char *key)
{
    struct shelved *found = find_exact(list, key);
    if (!found)
        return;
    free(found->key);
    buffer_free(&found->content);
    memmove(found, found + 1, (size_t)(list->items + --list->count - found) * sizeof *found);
}

static void insert(shelved_list *list, const char *key, const void *data, size_t size, int64_t modified_ms)
{
    struct shelved fresh = {.key = strdup(key), .modified_ms = modified_ms};
    buffer_append(&fresh.content, data, size);
    require(fresh.key && !fresh.content.failed && array_reserve(list, 1));
    take_out(list, fresh.key);
    size_t at = lower_bound(list, fresh.key);
    memmove(&list->items[at + 1], &list->items[at], (list->count++ - at) * sizeof fresh);
    list->items[at] = fresh;
}

void shelf_init(struct shelf *shelf)
{
    /* Years from this machine's clock, which nothing may go by. */
    *shelf = (struct shelf){.lock = PTHREAD_MUTEX_INITIALIZER, .now_ms = 12000 * DAY_MS, .page = 1000};
}

void shelf_free(struct shelf *shelf)
{
    for (shelved_list *list = &shelf->objects; list;
         list = list == &shelf->objects ? &shelf->uploads : NULL) {
        while (list->count)
            take_out(list, list->items[list->count - 1].key);
        free(list->items);
    }
}

void shelf_put(struct shelf *shelf, const char *key, const void *data, size_t size)
{
    pthread_mutex_lock(&shelf->lock);
    insert(&shelf->objects, key, data, size, shelf->now_ms);
    pthread_mutex_unlock(&shelf->lock);
}

void shelf_begin_upload(struct shelf *shelf, const char *key, int64_t modified_ms)
{
    insert(&shelf->uploads, key, "", 0, modified_ms);
}

void shelf_delete(struct shelf *shelf, const char *key)
{
    pthread_mutex_lock(&shelf->lock);
    take_out(&shelf->objects, key);
    pthread_mutex_unlock(&shelf->lock);
}

struct shelved *shelf_find(struct shelf *shelf, const char *prefix)
{
    return find_prefix(&shelf->objects, prefix, prefix);
}

void shelf_copy(struct shelf *shelf, const char *from, const char *to)
{
    struct key next = key_format("%s", from);
    for (const struct shelved *object; (object = find_prefix(&shelf->objects, next.text, from));) {
        next = key_format("%s\x01", object->key);
        shelf_put(shelf, key_format("%s%s", to, object->key + strlen(from)).text,
                  buffer_text(&object->content), object->content.size);
    }
}

uint64_t shelf_digest(const struct shelf *shelf)
{
    uint64_t hash = HASH_START + shelf->uploads.count;
    for (size_t i = 0; i < shelf->objects.count; i++) {
        const struct shelved *object = &shelf->objects.items[i];
        hash = hash_bytes(hash_bytes(hash, object->key, strlen(object->key)), buffer_text(&object->content),
                          object->content.size);
    }
    return hash;
}

static struct shelf *shelf_of(struct store *store)
{
    return ((struct client *)store)->shelf;
}

static s3ckpt_status begin(struct store *store, enum request request, const char *key,
                           const struct call *call)
{
    struct client *client = (struct client *)store;
    TRY(cancel_check(call->cancel, call->error));
    client->requests[request]++;
    s3ckpt_status status = client->before ? client->before(client, request, key) : S3CKPT_OK;
    return status ? fail(call->error, status, "the shelf refused \"%s\"", key) : S3CKPT_OK;
}

static s3ckpt_status put(struct store *store, const char *key, const struct store_body *body,
                         const struct call *call)
{
    TRY(begin(store, REQUEST_PUT, key, call));
    const struct shelf *shelf = shelf_of(store);
    if (shelf->capacity && shelf->objects.count + shelf->uploads.count >= shelf->capacity)
        return fail_system(call->error, EDQUOT, "the shelf has no room for \"%s\"", key);
    struct buffer whole = {0};
    for (size_t i = 0; i < body->span_count; i++)
        buffer_append(&whole, body->spans[i].iov_base, body->spans[i].iov_len);
    shelf_put(shelf_of(store), key, buffer_text(&whole), whole.size);
    buffer_free(&whole);
    return S3CKPT_OK;
}

static s3ckpt_status load(struct store *store, const char *key, size_t limit, struct buffer *to,
                          const struct call *call)
{
    struct shelf *shelf = shelf_of(store);
    TRY(begin(store, REQUEST_GET, key, call));
    buffer_truncate(to, 0);
    pthread_mutex_lock(&shelf->lock);
    const struct shelved *object = find_exact(&shelf->objects, key);
    if (object)
        buffer_append(to, buffer_text(&object->content), object->content.size);
    pthread_mutex_unlock(&shelf->lock);
    if (!object)
        return fail(call->error, S3CKPT_NOT_FOUND, "%s is not there", key);
    return to->size > limit ? fail(call->error, S3CKPT_DAMAGED, "%s is too long", key) : S3CKPT_OK;
}

static s3ckpt_status get(struct store *store, const char *key, uint64_t offset, uint64_t size,
                         store_sink *sink, void *user, const struct call *call)
{
    struct buffer whole = {0};
    s3ckpt_status status = load(store, key, SIZE_MAX, &whole, call);
    if (!status)
        status = offset + size > whole.size ? fail(call->error, S3CKPT_DAMAGED, "%s is too short", key)
                                            : sink(user, whole.data + offset, size, call->error);
    buffer_free(&whole);
    return status;
}

/* Each page is a request of its own, so a listing is no snapshot. */
static s3ckpt_status list_pages(struct store *store, enum request request, const char *prefix, bool shallow,
                                store_visitor *visit, void *user, const struct call *call)
{
    struct shelf *shelf = shelf_of(store);
    const shelved_list *list = request == REQUEST_LIST ? &shelf->objects : &shelf->uploads;
    struct key next = key_format("%s", prefix);
    s3ckpt_status status = S3CKPT_OK;
    for (bool more = true; more && !status;) {
        TRY(begin(store, request, prefix, call));
        pthread_mutex_lock(&shelf->lock);
        const struct shelved *object = find_prefix(list, next.text, prefix);
        for (size_t i = 0; i < shelf->page && object && !status; i++) {
            const char *slash = shallow ? strchr(object->key + strlen(prefix), '/') : NULL;
            struct key key = key_format("%.*s", slash ? (int)(slash - object->key) + 1 : -1, object->key);
            struct store_item item = {key.text, slash != NULL, object->content.size, object->modified_ms,
                                      "id"};
            status = visit(user, &item, call->error);
            next = key_format("%s%c", key.text, slash ? 0xff : 0x01);
            object = find_prefix(list, next.text, prefix);
        }
        more = object != NULL;
        pthread_mutex_unlock(&shelf->lock);
    }
    return status;
}

static s3ckpt_status list_objects(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                                  void *user, const struct call *call)
{
    return list_pages(store, REQUEST_LIST, prefix, shallow, visit, user, call);
}

static s3ckpt_status list_uploads(struct store *store, const char *prefix, store_visitor *visit, void *user,
                                  const struct call *call)
{
    return list_pages(store, REQUEST_UPLOADS, prefix, false, visit, user, call);
}

/* From the last key back, so that nothing can rest on the order within a call. */
static s3ckpt_status remove_keys(struct store *store, const char *const *keys, size_t count,
                                 const struct call *call)
{
    for (size_t done = 0; done < count; done++) {
        if (done % shelf_of(store)->page == 0)
            TRY(begin(store, REQUEST_DELETE, keys[count - 1 - done], call));
        shelf_delete(shelf_of(store), keys[count - 1 - done]);
    }
    return S3CKPT_OK;
}

static s3ckpt_status abort_upload(struct store *store, const char *key, const char *id,
                                  const struct call *call)
{
    struct shelf *shelf = shelf_of(store);
    require(!strcmp(id, "id"));
    TRY(begin(store, REQUEST_ABORT, key, call));
    pthread_mutex_lock(&shelf->lock);
    take_out(&shelf->uploads, key);
    pthread_mutex_unlock(&shelf->lock);
    return S3CKPT_OK;
}

static int64_t now_ms(struct store *store)
{
    return shelf_of(store)->now_ms;
}

static bool keeps_versions(struct store *store, const struct call *call)
{
    (void)call;
    return shelf_of(store)->keeps_versions;
}

static const struct store_ops shelf_ops = {.put = put,
                                           .get = get,
                                           .load = load,
                                           .list = list_objects,
                                           .remove = remove_keys,
                                           .list_uploads = list_uploads,
                                           .abort_upload = abort_upload,
                                           .now_ms = now_ms,
                                           .keeps_versions = keeps_versions};

void client_open(struct client *client, struct shelf *shelf, int connections)
{
    s3ckpt_root *root = &client->root;
    *client = (struct client){.store = {&shelf_ops, SHELF_URL},
                              .shelf = shelf,
                              .root.engine = {.options = &root->options, .process = process_identity()},
                              .root.series = {.store = &client->store,
                                              .network = workers_new("shelf", connections, false),
                                              .log = &root->engine.log,
                                              .name_template = DEFAULT_TEMPLATE,
                                              .run_id = root->ranks.run_id}};
    require(root->series.network && !random_hex(root->ranks.run_id, S3CKPT_RUN_ID_SIZE - 1, NULL));
}

void client_close(struct client *client)
{
    workers_free(client->root.series.network);
}

size_t client_requests(const struct client *client)
{
    size_t total = 0;
    for (int kind = 0; kind < REQUEST_KINDS; kind++)
        total += client->requests[kind];
    return total;
}
