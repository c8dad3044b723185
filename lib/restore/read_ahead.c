#include "restore/read_ahead.h"

#include <stdlib.h>
#include <string.h>

#include "series/folder.h"

/* Every rank fetches from every writer, so this is for small jobs. The fetches fit one round of requests. */
enum { MOST_RANKS = 8, MOST_OBJECTS = 64, MOST_COPIES = 2 * (MOST_RANKS + 1) + 2 };
#define RECORD_BYTES MIB
#define DATA_BYTES (256 * KIB)
/* A store that fails is left to the restore's own requests, which retry for longer and report why. */
#define READ_AHEAD_SECONDS 5.0

/* This holds the first bytes of an object, or all of it. */
struct object_copy {
    const struct folder_object *object;
    uint64_t wanted;
    struct buffer bytes;
};

struct read_ahead {
    struct store store;
    struct series *series;
    struct folder folder;
    struct object_copy copies[MOST_COPIES];
    size_t count;
    atomic_bool forgotten;
    struct side_task task;
    struct traffic traffic;
    struct guess guess;
};

bool read_ahead_pays(const struct series *series, int world_size)
{
    return world_size <= MOST_RANKS && store_is_remote(series->store);
}

static uint64_t bytes_wanted(const struct folder_object *object, const struct folder_object *head)
{
    if (object != head && (object->kind != KEY_OBJECT || strcmp(object->id.save, head->id.save) != 0))
        return 0;
    int64_t number = key_data_number(object->key);
    if (number >= 0)
        return number ? 0 : MIN(object->size, DATA_BYTES);
    return object->size <= RECORD_BYTES ? object->size : 0;
}

static s3ckpt_status fetch_copy(void *user, size_t index, const struct call *call)
{
    struct read_ahead *ahead = user;
    struct object_copy *copy = &ahead->copies[index];
    struct store *store = ahead->series->store;
    return store->ops->get(store, copy->object->key, 0, copy->wanted, store_append, &copy->bytes, call);
}

static s3ckpt_status fetch_copies(void *user, const struct call *given)
{
    struct read_ahead *ahead = user;
    const struct call *call = BRIEF_CALL(READ_AHEAD_SECONDS, given->cancel, given->traffic);
    const struct folder_object *head = NULL;
    for (size_t i = 0; !head && i < COUNT_OF(ahead->guess.names) && ahead->guess.names[i][0]; i++) {
        TRY(folder_list_part(ahead->series->store, ahead->guess.names[i], "", MOST_OBJECTS, &ahead->folder,
                             call));
        head = folder_head(&ahead->folder);
    }
    for (size_t i = 0; head && i < ahead->folder.objects.count; i++) {
        const struct folder_object *object = &ahead->folder.objects.items[i];
        uint64_t wanted = bytes_wanted(object, head);
        if (wanted && ahead->count == MOST_COPIES) {
            ahead->count = 0;
            break;
        }
        if (wanted)
            ahead->copies[ahead->count++] = (struct object_copy){.object = object, .wanted = wanted};
    }
    return workers_each(ahead->series->network, ahead->count, fetch_copy, ahead, call);
}

static const struct object_copy *find_copy(const struct read_ahead *ahead, const char *key)
{
    for (const struct object_copy *copy = ahead->copies; copy < ahead->copies + ahead->count; copy++)
        if (strcmp(copy->object->key, key) == 0 && copy->bytes.size == copy->wanted)
            return atomic_load(&ahead->forgotten) ? NULL : copy;
    return NULL;
}

static s3ckpt_status get(struct store *self, const char *key, uint64_t offset, uint64_t size,
                         store_sink *sink, void *user, const struct call *call)
{
    const struct read_ahead *ahead = CONTAINER_OF(self, struct read_ahead, store);
    const struct object_copy *copy = find_copy(ahead, key);
    struct store *store = ahead->series->store;
    if (copy && offset <= copy->wanted && size <= copy->wanted - offset)
        return sink(user, copy->bytes.data + offset, size, call->error);
    return store->ops->get(store, key, offset, size, sink, user, call);
}

static s3ckpt_status load(struct store *self, const char *key, size_t limit, struct buffer *out,
                          const struct call *call)
{
    const struct read_ahead *ahead = CONTAINER_OF(self, struct read_ahead, store);
    const struct object_copy *copy = find_copy(ahead, key);
    struct store *store = ahead->series->store;
    if (!copy || copy->wanted != copy->object->size || copy->wanted > limit)
        return store->ops->load(store, key, limit, out, call);
    buffer_truncate(out, 0);
    return store_append(out, copy->bytes.data, copy->bytes.size, call->error);
}

static void forget(struct store *self)
{
    atomic_store(&CONTAINER_OF(self, struct read_ahead, store)->forgotten, true);
}

struct read_ahead *read_ahead_start(struct series *series, const struct guess *guess, struct cancel *cancel)
{
    static const struct store_ops ops = {.get = get, .load = load, .forget = forget};
    struct read_ahead *ahead = calloc(1, sizeof *ahead);
    if (!ahead)
        return NULL;
    ahead->store = (struct store){.ops = &ops, .url = series->store->url};
    ahead->series = series;
    ahead->guess = *guess;
    side_start(&ahead->task, series->network, fetch_copies, ahead,
               &(struct call){cancel, &ahead->traffic, NULL});
    return ahead;
}

bool read_ahead_is_for(struct read_ahead *ahead, const char *name)
{
    for (size_t i = 0; ahead && i < COUNT_OF(ahead->guess.names); i++)
        if (strcmp(ahead->guess.names[i], name) == 0) {
            side_finish(&ahead->task, S3CKPT_OK, NULL);
            return strcmp(ahead->folder.name, name) == 0;
        }
    return false;
}

struct store *read_ahead_finish(struct read_ahead *ahead, struct traffic *traffic)
{
    side_finish(&ahead->task, S3CKPT_OK, NULL);
    traffic_add(traffic, &ahead->traffic);
    return &ahead->store;
}

void read_ahead_free(struct read_ahead *ahead)
{
    if (!ahead)
        return;
    side_abandon(&ahead->task);
    for (size_t i = 0; i < MOST_COPIES; i++)
        buffer_free(&ahead->copies[i].bytes);
    folder_free(&ahead->folder);
    free(ahead);
}
