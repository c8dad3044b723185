/* Everything that one checkpoint's folder holds, from one listing. */
#ifndef SURVEY_FOLDER_H
#define SURVEY_FOLDER_H

#include "format/catalog.h"
#include "store/store.h"

struct folder_object {
    char *key;
    uint64_t size;
    int64_t modified_ms;
    enum key_kind kind;
    struct commit_id id; /* as key_classify leaves it */
};

/* Empty when zeroed. */
struct folder {
    char name[NAME_SIZE];
    ARRAY(struct folder_object) objects; /* sorted by key */
};

/* Replaces what the folder held. Free it whatever happens. */
s3ckpt_status folder_list(struct store *store, const char *name, struct folder *folder,
                          const struct call *call);
void folder_free(struct folder *folder);

const struct folder_object *folder_find(const struct folder *folder, const char *key);
/* The highest manifest, or NULL. */
const struct folder_object *folder_head(const struct folder *folder);
/* Whether a deleter has marked this save. */
bool folder_marked(const struct folder *folder, const char *save);

/* S3CKPT_DAMAGED unless the object is there with this size. */
s3ckpt_status folder_expect(const struct folder *folder, const char *key, uint64_t size, s3ckpt_error *error);
/* The same for every object of the catalog. */
s3ckpt_status folder_check(const struct folder *folder, const struct manifest *manifest,
                           const struct catalog *catalog, s3ckpt_error *error);

#endif
