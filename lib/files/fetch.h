/* A fetch reads ranges of a plan's files out of the checkpoint. */
#ifndef FILES_FETCH_H
#define FILES_FETCH_H

#include "files/plan.h"

/*
 * A sink gets each byte of the range once, with its offset in the file, in any order and on several threads.
 * It returns 0 or an errno value.
 */
typedef int fetch_sink(void *user, uint64_t at, const void *data, size_t size);

/* A fetch collects ranges that are then read together. A zeroed one is empty. */
struct file_fetch {
    s3ckpt_state *state;
    struct region_read *reads;
};

/* Asks for the bytes from `begin` up to `end`. Those in the output's head go to the sink at once. */
s3ckpt_status fetch_add(struct file_fetch *fetch, const struct output *output, uint64_t begin, uint64_t end,
                        fetch_sink *sink, void *user, s3ckpt_error *error);
/* Reads what was asked for, unless `status` is a failure already, and empties the fetch either way. */
s3ckpt_status fetch_finish(struct file_fetch *fetch, const struct export_plan *plan, s3ckpt_status status,
                           s3ckpt_error *error);

/* Appends a whole file to the buffer. */
s3ckpt_status fetch_whole(const struct export_plan *plan, const struct output *output, struct buffer *to,
                          s3ckpt_error *error);

#endif
