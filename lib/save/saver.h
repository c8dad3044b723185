/* A root's saves in flight, as the calling thread sees them. */
#ifndef SAVE_SAVER_H
#define SAVE_SAVER_H

#include "root.h"

/* Starts the root's saving threads, unless they run. */
s3ckpt_status saver_start(s3ckpt_root *root, s3ckpt_error *error);

/* These take a root that has never saved. Waits until every save has ended; an interrupt cancels them. */
s3ckpt_status saver_drain(s3ckpt_root *root, struct cancel *cancel, s3ckpt_error *error);
/* Forgets the saves before this one, or with NULL all, that have ended, and returns the first failure that no
 * call has reported. */
s3ckpt_status saver_reap(s3ckpt_root *root, const s3ckpt_job *before, s3ckpt_error *error);
/* After draining and reaping. */
void saver_free(s3ckpt_root *root);

#endif
