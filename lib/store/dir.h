/*
 * This store lies in a directory, which any number of processes and machines may share.
 *
 * An object is first written to a draft, which is a hidden file beside its place. The draft is synced and
 * renamed, and then every folder up to the root is synced. A new empty object needs no draft. Deletes are
 * synced too, and remove the folders that they empty.
 *
 * A key with an empty part, "." or ".." is S3CKPT_INVALID. Symbolic links below the root are followed for
 * reading and listing, but nothing is ever written or deleted through one.
 */
#ifndef STORE_DIR_H
#define STORE_DIR_H

#include <limits.h>
#include <sys/stat.h>

#include "base/disk.h"
#include "store/store.h"

/* This creates nothing. The store's url is the same for every spelling of `path`, even if it is missing. */
s3ckpt_status dir_store_open(struct store **store, const char *path, s3ckpt_error *error);

/* The rest is shared by the files of this store. A function that returns an int gives 0 or an errno value. */

/* A draft's name is DRAFT_PREFIX, the upload's id, "-" and the object's name. */
#define DRAFT_PREFIX ".s3ckpt-draft-"
#define DRAFT_ID_DIGITS 16

struct dir_store {
    struct store store;
    atomic_bool root_synced; /* The folders above the root have been synced. */
    atomic_int_least64_t clock_offset_ms;
    char root[PATH_MAX];
};

static inline struct dir_store *dir_of(struct store *store)
{
    return (struct dir_store *)store;
}

/* Checks that the first `length` bytes of the key can name a file. */
s3ckpt_status dir_key_check(const struct dir_store *dir, const char *key, size_t length, s3ckpt_error *error);
int dir_draft_name(char to[NAME_MAX + 1], const char *key, const char *id);
int64_t dir_modified_ms(const struct stat *file);
/* Learns the store's clock from a file that was stamped after `before_ms` by this machine's clock. */
void dir_read_clock(struct dir_store *dir, int file, int64_t before_ms);
/* True if the errno value says that nothing is there. */
bool dir_absent(int number);
/* This is the stricter form for answers to the caller: a lost mount must not pass for an empty root. */
bool dir_missing(const struct dir_store *dir, int number);
/* Reports "cannot VERB ROOT/KEY", with the cause and its remedy. */
s3ckpt_status dir_fail(const struct dir_store *dir, const char *verb, const char *key, int number,
                       s3ckpt_error *error);

/* Opens the folder that holds `key`. A file in the way below the root gives ENOENT, unless creating. */
int dir_open_folder(struct dir_store *dir, const char *key, enum disk_walk walk, int *folder);
/* Syncs the folder that holds `key`, and all above it. */
int dir_sync_folders(struct dir_store *dir, const char *key, int folder);
/* Call this after a delete. It removes the empty folders above `key`, and syncs the first that stays. */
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
