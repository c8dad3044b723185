/* What the files of the directory store share. Functions that return an int give 0 or an errno value. */
#ifndef STORE_DIR_INTERNAL_H
#define STORE_DIR_INTERNAL_H

#include <limits.h>
#include <sys/stat.h>

#include "store/dir.h"

/* An open upload is the file DRAFT_PREFIX, its id, "-" and the object's name. */
#define DRAFT_PREFIX ".s3ckpt-draft-"
#define DRAFT_ID_DIGITS 16

struct dir_store {
    struct store store;
    atomic_bool root_synced; /* into its own parent, and so on up */
    atomic_int_least64_t clock_offset_ms;
    char root[PATH_MAX];
};

static inline struct dir_store *dir_of(struct store *store)
{
    return (struct dir_store *)store;
}

/* The part after the last "/". */
const char *dir_key_name(const char *key);
/* Checks the first `length` bytes. */
s3ckpt_status dir_key_check(const struct dir_store *dir, const char *key, size_t length, s3ckpt_error *error);
int dir_draft_name(char to[NAME_MAX + 1], const char *key, const char *id);
int64_t dir_modified_ms(const struct stat *file);
/* Learns the store's clock from a file that was stamped after `before_ms` by ours. */
void dir_read_clock(struct dir_store *dir, int file, int64_t before_ms);
/* Whether an errno value says that nothing is there. */
bool dir_absent(int number);
/* The same, but sure enough to tell the caller: a lost mount must not pass for an empty root. */
bool dir_missing(const struct dir_store *dir, int number);
/* Reports "cannot VERB ROOT/KEY", with the cause and its remedy. */
s3ckpt_status dir_fail(const struct dir_store *dir, const char *verb, const char *key, int number,
                       s3ckpt_error *error);

enum dir_walk {
    DIR_READ,   /* follows links */
    DIR_DELETE, /* refuses them, with ELOOP */
    DIR_CREATE  /* refuses them, and makes what is missing */
};

/* Opens the folder that holds `key`. ENOTDIR is about the root, unless creating: further down it is ENOENT.
 */
int dir_open_folder(struct dir_store *dir, const char *key, enum dir_walk walk, int *folder);
/* Syncs the folder that holds `key`, and all above it. */
int dir_sync_folders(struct dir_store *dir, const char *key, int folder);
/* After a delete: removes the folders above `key` that are empty, and syncs the first that stays. */
int dir_tidy_folders(struct dir_store *dir, const char *key);

s3ckpt_status dir_put(struct store *store, const char *key, const struct store_body *body,
                      const struct call *call);
s3ckpt_status dir_upload_begin(struct store *store, const char *key, uint64_t part_size,
                               struct store_upload **upload, const struct call *call);
s3ckpt_status dir_upload_part(struct store_upload *upload, uint32_t number, const struct store_body *body,
                              const struct call *call);
s3ckpt_status dir_upload_complete(struct store_upload *upload, const struct call *call);
void dir_upload_end(struct store_upload *upload);

s3ckpt_status dir_list(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                       void *user, const struct call *call);
s3ckpt_status dir_list_uploads(struct store *store, const char *prefix, store_visitor *visit, void *user,
                               const struct call *call);

#endif
