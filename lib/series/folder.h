/* A folder is the result of one listing of a checkpoint's name. */
#ifndef SERIES_FOLDER_H
#define SERIES_FOLDER_H

#include "format/catalog.h"
#include "store/store.h"

struct folder_object {
    char *key;
    uint64_t size;
    int64_t modified_ms;
    enum key_kind kind;
    struct commit_id id; /* A manifest's key gives all of this. Other keys give at most the save. */
};

/* It is empty when zeroed. */
struct folder {
    char name[NAME_SIZE];
    ARRAY(struct folder_object) objects; /* These are sorted by key. */
};

/* A commit passes this to the prune that follows it, which then need not fetch it again. */
struct published {
    struct folder folder;   /* This listing confirmed that the checkpoint is whole. */
    struct buffer manifest; /* This is the manifest's text. */
};

/* Lists the folder, replacing what `folder` held. Free it whatever happens. */
s3ckpt_status folder_list(struct store *store, const char *name, struct folder *folder,
                          const struct call *call);
/* Lists only the names that begin with `start`, and gives up with S3CKPT_CANCELLED after `most` objects. */
s3ckpt_status folder_list_part(struct store *store, const char *name, const char *start, size_t most,
                               struct folder *folder, const struct call *call);
/* Lists the manifests, the pin, the marks, the flags and the holds, but not the objects of the saves. */
s3ckpt_status folder_list_top(struct store *store, const char *name, struct folder *folder,
                              const struct call *call);
void folder_free(struct folder *folder);

/* Returns the manifest that is the folder's checkpoint, or NULL. No other code decides which one that is. */
const struct folder_object *folder_head(const struct folder *folder);
const struct folder_object *folder_find(const struct folder *folder, const char *key);
bool folder_object_is_data(const struct folder_object *object);
uint64_t folder_data_bytes(const struct folder *folder, const char *save);
bool folder_is_pinned(const struct folder *folder);
/* True if the save has a key of this kind here, such as a deleter's mark. */
bool folder_has(const struct folder *folder, const char *save, enum key_kind kind);

/*
 * A save's fingerprint is the sum of those of its objects. It changes if an object is added, deleted or
 * resized.
 */
uint64_t folder_fingerprint(const struct folder *folder, const char *save);
uint64_t object_fingerprint(const char *key, uint64_t size);

/* Fails with S3CKPT_DAMAGED unless the folder that is its `user` holds the object, with this size. */
object_visitor folder_expect;
/* Does the same for every object of the catalog. */
s3ckpt_status folder_check(const struct folder *folder, const struct manifest *manifest,
                           const struct catalog *catalog, s3ckpt_error *error);

#endif
