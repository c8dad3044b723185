/* These functions decide how much staging memory and spare GPU memory a save takes. */
#ifndef SAVE_RESERVE_H
#define SAVE_RESERVE_H

#include "save/job.h"

/* Grows the pool for a job that is planned, beside what earlier saves still hold, and sets `pool_blocks`. */
s3ckpt_status reserve_blocks(s3ckpt_job *job, s3ckpt_error *error);

/* Checks the spare memory that the options lend, and sets the job's `spare`. Call it before planning. */
s3ckpt_status reserve_find_spare(s3ckpt_job *job, const s3ckpt_save_options *options, s3ckpt_error *error);
/* Gives as many of the last batches as fit a place in the spare memory, and leaves the others to the fence.
 */
s3ckpt_status reserve_place_batches(s3ckpt_job *job, s3ckpt_error *error);

#endif
