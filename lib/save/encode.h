/* Checksums and compression, only just ahead of the uploads, so that each batch is judged on how those go
 * now. */
#ifndef SAVE_ENCODE_H
#define SAVE_ENCODE_H

#include "s3ckpt.h"
#include "save/governor.h"

struct batch;

/* Under the job's lock. */
struct encoding {
    size_t connections; /* to keep supplied */
    size_t next;
    int submitted;
    double seconds; /* of a processor, spent on compressing */
    uint64_t bytes; /* what went into that */
    struct governor governor;
};

/* With the job's lock held. Before the first batch, and again once the store has answered. */
void encode_aim(s3ckpt_job *job);
/* With the job's lock held. The batch has been captured. */
void encode_submit(struct batch *batch);
/* With the job's lock held. Starts as many captured batches as the uploads have use for. */
void encode_more(s3ckpt_job *job);

#endif
