/*
 * The capture is the start of a save's pipeline. It takes the snapshot, from the trainer's memory into
 * staging blocks.
 */
#ifndef SAVE_CAPTURE_H
#define SAVE_CAPTURE_H

#include "save/job.h"

/* ---- For the trainer's thread ---- */

/* Makes the snapshot wait for the work that is queued on the stream. */
s3ckpt_status capture_follow(s3ckpt_job *job, void *stream, s3ckpt_error *error);
/* Copies the batches that have a place in the spare memory there, ahead of later work on the stream. If that
 * fails, it leaves them to the fence. */
s3ckpt_status capture_into_spare(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error);
/* Starts the capture. */
void capture_start(s3ckpt_job *job);
/* Waits until the memory that cannot wait for a fence is safe to change. */
s3ckpt_status capture_await_early(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error);
/* Makes later work on the stream wait for all of the snapshot that is not in the spare memory. */
s3ckpt_status capture_fence(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error);

/* ---- For the commit thread ---- */

/* Gives back the blocks that the job still holds. The pipeline must be idle, or the job detached. */
void capture_end(s3ckpt_job *job);
/*
 * Lets a failed save end although a read callback has hung, and returns true if it may. That is safe once its
 * only tasks are copies that are queued or inside a callback, since those keep their blocks and begin no
 * other callback.
 */
bool capture_detach(s3ckpt_job *job);

#endif
