/* These functions check models that come in several files, called shards, for a missing one. */
#ifndef FILES_SHARDS_H
#define FILES_SHARDS_H

#include <jansson.h>

#include "base/log.h"
#include "base/table.h"
#include "files/tree.h"

/*
 * Adds the relative paths of the index's shards to the set. It fails with S3CKPT_DAMAGED if one is missing,
 * and sets *all_absent if they all are.
 */
s3ckpt_status shards_of_index(const struct tree *tree, const struct source_file *index, struct table *paths,
                              bool *all_absent, s3ckpt_error *error);

/*
 * Fails with S3CKPT_DAMAGED if a model at any depth lacks a shard that its index names. With `by_number`,
 * shards that no index names must also be complete by their own count, as in model-00001-of-00002.
 */
s3ckpt_status shards_check(const struct tree *tree, bool by_number, struct log *log, s3ckpt_error *error);

/* True if the file only has a model's name: macOS's "._NAME", or Hugging Face's mark of an absent file. */
bool source_is_lookalike(const struct source_file *source);

#endif
