/* These functions check weights that are not in a safetensors file, as far as their format allows. */
#ifndef FILES_WEIGHTS_H
#define FILES_WEIGHTS_H

#include "base/log.h"
#include "files/tree.h"

/* Returns whether the file's name is that of a model's weights, in any format. */
bool source_is_weights(const struct source_file *source);

/* True for a name like variables.data-00000-of-00002. These shards count from 0, and one may be empty. */
bool source_is_tensorflow_shard(const struct source_file *source);

/*
 * Fails with S3CKPT_DAMAGED if the file is empty weights, a Git LFS pointer in place of weights, or a file of
 * torch.save that lacks its end.
 */
s3ckpt_status weights_check(const struct tree *tree, const struct source_file *source, struct log *log,
                            s3ckpt_error *error);

#endif
