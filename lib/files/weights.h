/* These functions check weights that are not in a safetensors file, as far as their format allows. */
#ifndef FILES_WEIGHTS_H
#define FILES_WEIGHTS_H

#include "files/tree.h"

/* Returns whether the file's name is that of a model's weights, in any format. */
bool source_is_weights(const struct source_file *source);

/* Fails with S3CKPT_DAMAGED if the file is empty weights, or a file of torch.save that lacks its end. */
s3ckpt_status weights_check(const struct source_file *source, s3ckpt_error *error);

#endif
