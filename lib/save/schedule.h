/* Decides what a save does next. Hold the job's lock for all of these. */
#ifndef SAVE_SCHEDULE_H
#define SAVE_SCHEDULE_H

#include "save/job.h"

/* Call this after every change to a job. It starts whatever may run now, and wakes the threads that wait. */
void job_schedule(s3ckpt_job *job);
/* Returns the state that follows the job's present one, whose work has ended with `status`. */
enum job_state job_next_state(const s3ckpt_job *job, s3ckpt_status status);

/* True if this batch's copy must wait for earlier ones to end, so as to leave the link to the trainer. */
bool job_is_paced(const s3ckpt_job *job, size_t batch);
/* True if the capture thread may begin its next batch. */
bool job_may_capture(const s3ckpt_job *job);
/* True once s3ckpt_save may return, since host memory is copied and the urgent GPU copies are queued. */
bool job_may_return(const s3ckpt_job *job);
/* True once s3ckpt_fence may return, since only the GPU's own copies and the spare memory's are left. */
bool job_may_fence(const s3ckpt_job *job);
/* True once every batch's copies are queued, or never will be. */
bool job_is_submitted(const s3ckpt_job *job);

/* Returns how many staging blocks it takes to keep this many connections busy. */
size_t window_for(const struct pool *pool, uint64_t part_size, size_t connections);

#endif
