/* Taking the snapshot: from the trainer's memory into staging blocks. */
#ifndef SAVE_CAPTURE_H
#define SAVE_CAPTURE_H

#include "save/job.h"

/* These three run on the calling thread. Orders the snapshot after what is queued on the stream. */
s3ckpt_status capture_follow(s3ckpt_job *job, void *stream, s3ckpt_error *error);
/* Starts the job's capture, and returns once what cannot wait for a fence is safe. */
s3ckpt_status capture_start(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error);
/* Orders later work on the stream after the snapshot. */
s3ckpt_status capture_fence(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error);

/* On the finisher, once every stage is idle: gives back the blocks that are still held. */
void capture_end(s3ckpt_job *job);
/*
 * Lets a failed save end although a read callback has hung, and returns true if it may. That is safe once its
 * only tasks are copies that are queued or inside a callback, since those keep their blocks and begin no
 * other callback.
 */
bool capture_detach(s3ckpt_job *job);

#endif
