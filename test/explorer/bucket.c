#include "test/explorer/bucket.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "test/explorer/dice.h"
#include "test/explorer/history.h"
#include "test/explorer/model.h"
#include "test/explorer/scheduler.h"

enum { ROOM_FOR_A_KEY = 64 };

struct bucket bucket;

void bucket_reset(void)
{
    free(bucket.objects.items);
    free(bucket.uploads.items);
    bucket = (struct bucket){0};
}

size_t bucket_seek(const char *key)
{
    size_t low = 0, high = bucket.objects.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(bucket.objects.items[middle]->key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct object *record_at(size_t at, const char *key)
{
    bool found = at < bucket.objects.count && strcmp(bucket.objects.items[at]->key, key) == 0;
    return found ? bucket.objects.items[at] : NULL;
}

struct object *bucket_find(const char *key)
{
    struct object *object = record_at(bucket_seek(key), key);
    return object && object->present ? object : NULL;
}

bool bucket_has_room(size_t size)
{
    return !bucket.capacity || bucket.used + size + ROOM_FOR_A_KEY <= bucket.capacity;
}

static int64_t listed_time(void)
{
    int64_t now_ms = scheduler_wall_ms();
    return history.conditions.coarse_times ? now_ms - now_ms % 1000 : now_ms;
}

static struct object *record_of(const char *key)
{
    size_t at = bucket_seek(key);
    struct object *object = record_at(at, key);
    if (object)
        return object;
    if (!array_reserve(&bucket.objects, 1))
        abort();
    struct object **items = bucket.objects.items;
    memmove(items + at + 1, items + at, (bucket.objects.count++ - at) * sizeof(struct object *));
    items[at] = NEW(struct object);
    items[at]->key = key;
    return items[at];
}

static void take_away(struct object *object)
{
    bucket.used -= object->present ? object->size + ROOM_FOR_A_KEY : 0;
    object->present = false;
}

void bucket_put(const char *key, const char *data, size_t size, const struct sender *sender)
{
    struct object *object = record_of(key);
    bool differs =
        object->data && !object->damage && (object->size != size || memcmp(object->data, data, size) != 0);
    if (object->save && object->data && !object->present)
        model_revived(object);
    take_away(object);
    *object = (struct object){key, true, data, size, listed_time(), DAMAGE_NONE, object->save, 0, NULL};
    bucket.used += size + ROOM_FOR_A_KEY;
    model_stored(object, differs, sender);
}

void bucket_delete(const char *key, const struct sender *sender)
{
    struct object *object = bucket_find(key);
    if (!object)
        return;
    take_away(object);
    model_deleted(object, sender);
}

void bucket_flip_bit(struct object *object)
{
    char *copy = memcpy(history_allocate(object->size + 1), object->data, object->size);
    copy[dice_below((int)object->size)] ^= 1;
    object->data = copy;
}

void bucket_damage(struct object *object)
{
    object->damage = DICE_PICK(enum damage, DAMAGE_FLIPPED, DAMAGE_FLIPPED, DAMAGE_SHORTENED);
    if (object->damage == DAMAGE_FLIPPED) {
        bucket_flip_bit(object);
    } else if (dice_chance(0.5) && !strstr(object->key, "/manifest-")) {
        take_away(object);
    } else {
        object->size--;
        bucket.used--;
    }
    story("%s %s",
          !object->present                   ? "loses"
          : object->damage == DAMAGE_FLIPPED ? "flips a bit of"
                                             : "shortens",
          object->key);
    model_damaged(object);
}

struct open_upload *bucket_begin_upload(const char *key)
{
    struct open_upload *upload = NEW(struct open_upload);
    *upload = (struct open_upload){.key = key, .open = true, .modified_ms = listed_time()};
    text_print(upload->id, sizeof upload->id, "%zu", bucket.uploads.count);
    if (!array_push(&bucket.uploads, upload))
        abort();
    return upload;
}

void bucket_grow_upload(struct open_upload *upload, size_t size)
{
    upload->size += size;
    upload->modified_ms = listed_time();
    bucket.used += size;
}

void bucket_close_upload(struct open_upload *upload)
{
    bucket.used -= upload->open ? upload->size : 0;
    upload->open = false;
}
