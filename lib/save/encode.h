/* Encoding is the middle of a save's pipeline. It checksums each batch, and compresses it where that pays. */
#ifndef SAVE_ENCODE_H
#define SAVE_ENCODE_H

#include "save/job.h"

/* Starts on the next batch, which has been captured. Hold the job's lock. */
void encode_next(s3ckpt_job *job);

#endif
