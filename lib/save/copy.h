/* These functions move a batch's bytes from the trainer's memory to its staging block. capture.c decides
 * when. */
#ifndef SAVE_COPY_H
#define SAVE_COPY_H

#include "save/job.h"

/* Performs the moves of a source that is not on a GPU. */
s3ckpt_status copy_moves(s3ckpt_job *job, const struct source *source, const struct moves *moves,
                         s3ckpt_error *error);
/* Fills the block. A blocking save leaves what it can where it lies. */
s3ckpt_status copy_from_host(struct batch *batch, s3ckpt_error *error);

/* Submits the copies of `count` batches into the spare memory, where they lie as they will in their blocks.
 */
s3ckpt_status copy_to_spare(struct batch *first, size_t count, s3ckpt_error *error);
/* Submits the copies that fill adjacent blocks, from the spare memory if the batches are there. */
s3ckpt_status copy_from_gpu(struct batch *first, size_t count, s3ckpt_error *error);
/* A GPU sends a permuted tensor in its own order. Call this for a `permuted` batch once its copies have
 * ended. */
s3ckpt_status copy_reorder(struct batch *batch, s3ckpt_error *error);

#endif
