/*
 * The stream is the end of a save's pipeline. It lays the encoded batches end to end, cuts the result into
 * parts of one size, and uploads each part straight from the blocks where its bytes lie.
 */
#ifndef SAVE_STREAM_H
#define SAVE_STREAM_H

#include "save/job.h"

/* Chooses the part size for a rank that stores this many bytes. */
uint64_t stream_part_size(const struct engine *engine, uint64_t bytes);

/* Cuts the encoded batches that are next in order into parts, which then wait. Hold the job's lock. */
void stream_cut_parts(s3ckpt_job *job);
/* True if the first waiting part is a whole object, which appears once it is sent. Hold the job's lock. */
bool stream_next_is_object(const s3ckpt_job *job);
/* Starts to upload the first waiting part. Hold the job's lock. */
void stream_send_next(s3ckpt_job *job);

/* ---- For the commit thread, once the pipeline is idle ---- */

/* Returns the sizes of the objects, which the caller frees, or NULL if memory runs out. */
uint64_t *stream_object_sizes(const s3ckpt_job *job);
/* Completes the multipart uploads. */
s3ckpt_status stream_complete(s3ckpt_job *job, const struct call *call);
/* Aborts the uploads that were not completed, and frees the stream. Only its counts remain. */
void stream_end(s3ckpt_job *job);

#endif
