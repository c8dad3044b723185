/* A rank's stored bytes end to end, cut into parts of one size and uploaded straight from where they lie. */
#ifndef SAVE_STREAM_H
#define SAVE_STREAM_H

#include "base/size.h"
#include "root.h"

/* Under the job's lock. */
struct stream {
    uint64_t part_size;
    size_t next_batch;
    ARRAY(struct object *) objects;
    struct part *filling;
    ARRAY(struct part *) waiting; /* for stream_open, and then for a connection */
    bool open;
    size_t parts_pending, parts_ended; /* the pending include those waiting */
    size_t blocks_released;
    uint64_t stored_bytes, raw_bytes_ended;
};

/* For a shard of `bytes`, within the root's options. */
uint64_t stream_part_size(const s3ckpt_root *root, uint64_t bytes);
/* The blocks of the pool that keep so many connections supplied. */
size_t stream_window(const s3ckpt_root *root, uint64_t part_size, size_t connections);

/* With the job's lock held. Takes in the encoded batches that are next in order. */
void stream_advance(s3ckpt_job *job);

/* The rest is the finisher's. Uploads begin only with this. */
void stream_open(s3ckpt_job *job);
/* Once every stage is idle. Completes the objects and gives their sizes, which the caller frees. */
s3ckpt_status stream_complete(s3ckpt_job *job, uint64_t **sizes, const struct call *call);
/* Aborts what was not completed and frees the stream. objects.count stays. */
void stream_end(s3ckpt_job *job);

#endif
