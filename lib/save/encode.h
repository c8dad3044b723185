/* Checksums and compression, only just ahead of the uploads, so that each batch is judged on how those go
 * now. */
#ifndef SAVE_ENCODE_H
#define SAVE_ENCODE_H

#include <stdatomic.h>

#include "s3ckpt.h"

struct batch;

/* Under the job's lock, but for `running`. */
struct encoding {
    size_t next;
    int submitted;
    atomic_int running;
    double load; /* of the machine, smoothed */
};

/* With the job's lock held. The batch has been captured. */
void encode_submit(struct batch *batch);
/* With the job's lock held. Starts as many captured batches as the uploads have use for. */
void encode_more(s3ckpt_job *job);

#endif
