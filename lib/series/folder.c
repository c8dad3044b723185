#include "series/folder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"

struct folder_lister {
    struct folder *folder;
    size_t most;
};

static s3ckpt_status see_object(void *user, const struct store_item *item, s3ckpt_error *error)
{
    const struct folder_lister *lister = user;
    struct folder *folder = lister->folder;
    if (folder->objects.count == lister->most)
        return fail(error, S3CKPT_CANCELLED, "%s holds over %zu objects", folder->name, lister->most);
    struct folder_object object = {
        .key = strdup(item->key), .size = item->size, .modified_ms = item->modified_ms};
    object.kind = key_classify(item->key + strlen(folder->name) + 1, &object.id);
    if (object.key && array_push(&folder->objects, object))
        return S3CKPT_OK;
    free(object.key);
    return fail_memory(error);
}

static int compare_objects(const void *a, const void *b)
{
    return strcmp(((const struct folder_object *)a)->key, ((const struct folder_object *)b)->key);
}

static s3ckpt_status list(struct store *store, const char *name, const char *start, bool shallow, size_t most,
                          struct folder *folder, const struct call *call)
{
    struct key copy = key_format("%s", name); /* `name` may point into the folder that is freed here. */
    folder_free(folder);
    text_print(folder->name, NAME_SIZE, "%s", copy.text);
    TRY(store->ops->list(store, key_format("%s/%s", copy.text, start).text, shallow, see_object,
                         &(struct folder_lister){folder, most}, call));
    array_sort(&folder->objects, compare_objects);
    return S3CKPT_OK;
}

s3ckpt_status folder_list_part(struct store *store, const char *name, const char *start, size_t most,
                               struct folder *folder, const struct call *call)
{
    return list(store, name, start, *start, most, folder, call);
}

s3ckpt_status folder_list_top(struct store *store, const char *name, struct folder *folder,
                              const struct call *call)
{
    return list(store, name, "", true, SIZE_MAX, folder, call);
}

s3ckpt_status folder_list(struct store *store, const char *name, struct folder *folder,
                          const struct call *call)
{
    return folder_list_part(store, name, "", SIZE_MAX, folder, call);
}

void folder_free(struct folder *folder)
{
    for (size_t i = 0; i < folder->objects.count; i++)
        free(folder->objects.items[i].key);
    free(folder->objects.items);
    *folder = (struct folder){0};
}

const struct folder_object *folder_find(const struct folder *folder, const char *key)
{
    return array_find(&folder->objects, &(struct folder_object){.key = (char *)key}, compare_objects);
}

const struct folder_object *folder_head(const struct folder *folder)
{
    const struct folder_object *head = NULL;
    FOR_EACH (const struct folder_object, object, folder->objects)
        if (object->kind == KEY_MANIFEST && (!head || commit_id_compare(&object->id, &head->id) > 0))
            head = object;
    return head;
}

bool folder_object_is_data(const struct folder_object *object)
{
    return object->kind == KEY_OBJECT && key_data_number(object->key) >= 0;
}

uint64_t folder_data_bytes(const struct folder *folder, const char *save)
{
    uint64_t bytes = 0;
    FOR_EACH (const struct folder_object, object, folder->objects)
        if (folder_object_is_data(object) && strcmp(object->id.save, save) == 0)
            bytes += object->size;
    return bytes;
}

bool folder_is_pinned(const struct folder *folder)
{
    return folder_find(folder, key_pin(folder->name).text) != NULL;
}

bool folder_has(const struct folder *folder, const char *save, enum key_kind kind)
{
    FOR_EACH (const struct folder_object, object, folder->objects)
        if (object->kind == kind && strcmp(object->id.save, save) == 0)
            return true;
    return false;
}

uint64_t object_fingerprint(const char *key, uint64_t size)
{
    return hash_mix(hash_mix(hash_bytes(HASH_START, key, strlen(key))) + size);
}

uint64_t folder_fingerprint(const struct folder *folder, const char *save)
{
    uint64_t sum = 0;
    FOR_EACH (const struct folder_object, object, folder->objects)
        if (object->kind == KEY_OBJECT && strcmp(object->id.save, save) == 0)
            sum += object_fingerprint(object->key, object->size);
    return sum;
}

s3ckpt_status folder_expect(void *folder, const char *key, uint64_t size, s3ckpt_error *error)
{
    const struct folder_object *object = folder_find(folder, key);
    if (object && object->size == size)
        return S3CKPT_OK;
    if (object)
        error_set(error, S3CKPT_DAMAGED, "%s has %" PRIu64 " bytes instead of %" PRIu64, key, object->size,
                  size);
    else
        error_set(error, S3CKPT_DAMAGED, "%s is missing", key);
    if (error)
        text_print(error->key, sizeof error->key, "%s", key);
    return S3CKPT_DAMAGED;
}

s3ckpt_status folder_check(const struct folder *folder, const struct manifest *manifest,
                           const struct catalog *catalog, s3ckpt_error *error)
{
    return catalog_objects(catalog, manifest, folder->name, folder_expect, (void *)folder, error);
}
