/* What the simulated store holds. Changes take effect at once, and the model sees each of them. */
#ifndef EXPLORER_BUCKET_H
#define EXPLORER_BUCKET_H

#include "base/size.h"
#include "test/explorer/process.h"

enum damage { DAMAGE_NONE, DAMAGE_FLIPPED, DAMAGE_SHORTENED };

/* A key that has been written. The record stays when the object is deleted. */
struct object {
    const char *key;
    bool present;
    const char *data;
    size_t size;
    int64_t modified_ms;
    enum damage damage;
    /* The model's notes. */
    struct save *save;
    double stored_at;
    const struct process *stored_by;
};

struct open_upload {
    const char *key;
    char id[16];
    bool open;
    size_t size;
    int64_t modified_ms;
};

struct bucket {
    ARRAY(struct object *) objects; /* sorted by key */
    ARRAY(struct open_upload *) uploads;
    size_t used;     /* each object takes some room beyond its bytes */
    size_t capacity; /* or 0 for no limit */
    double full_at;  /* when it last refused a write for lack of room */
    bool denies_deletes;
};

/* Who sent a write, and why. */
struct sender {
    struct process *process;
    struct intent intent;
    bool late; /* the process had stopped waiting for the request */
};

extern struct bucket bucket;

void bucket_reset(void);
/* The position of the first key that is not below this one. */
size_t bucket_seek(const char *key);
/* NULL unless the object is present. */
struct object *bucket_find(const char *key);
bool bucket_has_room(size_t size);

/* The key and the data, which a NUL follows, must last as long as the history. */
void bucket_put(const char *key, const char *data, size_t size, const struct sender *sender);
void bucket_delete(const char *key, const struct sender *sender);
/* Flips a bit of the object, cuts it short or loses it, as the dice say. */
void bucket_damage(struct object *object);
/* Gives the object a copy of its bytes with one bit flipped. */
void bucket_flip_bit(struct object *object);

struct open_upload *bucket_begin_upload(const char *key);
void bucket_grow_upload(struct open_upload *upload, size_t size);
void bucket_close_upload(struct open_upload *upload);

#endif
