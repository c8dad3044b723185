/*
 * Fetching a checkpoint's own records. What fails its check is fetched again before it counts as damaged,
 * since the network can flip bits too. A message names the object.
 */
#ifndef SURVEY_RECORDS_H
#define SURVEY_RECORDS_H

#include "format/catalog.h"
#include "store/store.h"

#define FETCH_ATTEMPTS 3

/* Fetches `size` bytes from `offset`, or with a size of 0 a whole manifest, until `accept` takes them. */
typedef s3ckpt_status record_check(void *user, const struct buffer *stored, s3ckpt_error *error);
s3ckpt_status record_fetch(struct store *store, const char *key, uint64_t offset, uint64_t size,
                           record_check *accept, void *user, const struct call *call);

/* Puts "URL/KEY is damaged: " before the message, or the like for the status, and records the key. */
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
