/*
 * These functions fetch a checkpoint's manifest, catalog and indexes. Bytes that fail their check are fetched
 * again before they count as damaged, since the network can flip bits too. Every message names the object.
 */
#ifndef SERIES_RECORDS_H
#define SERIES_RECORDS_H

#include "format/catalog.h"
#include "store/store.h"

#define FETCH_ATTEMPTS 3

/*
 * Fetches `size` bytes from `offset`, or a whole manifest if `size` is 0, and passes them to `accept`. It
 * tries again while that finds them damaged.
 */
typedef s3ckpt_status record_check(void *user, const struct buffer *stored, s3ckpt_error *error);
s3ckpt_status record_fetch(struct store *store, const char *key, uint64_t offset, uint64_t size,
                           record_check *accept, void *user, const struct call *call);

/* Starts the error's message with the object's URL and what is wrong with it, and records the key. */
s3ckpt_status record_blame(const struct store *store, const char *key, s3ckpt_status status,
                           s3ckpt_error *error);

/*
 * `name` is the folder, which differs from manifest->name in a copy. S3CKPT_NOT_FOUND means that the object
 * is gone. Free the result whatever happens.
 */
s3ckpt_status manifest_load(struct store *store, const char *name, const struct commit_id *id,
                            struct manifest *manifest, const struct call *call);
s3ckpt_status catalog_load(struct store *store, const char *name, const struct manifest *manifest,
                           struct catalog *catalog, const struct call *call);

#endif
