/*
 * What ranks exchange inside a call that they all make, on the calling thread: over the root's collective
 * where it has one, else through notes.
 */
#ifndef NOTES_MEET_H
#define NOTES_MEET_H

#include "root.h"

#define MEET_GATHER_LIMIT 64

s3ckpt_status meet_share(s3ckpt_root *root, void *data, size_t size, int from_rank, const struct call *call);
/* `all` takes `size` bytes, at most MEET_GATHER_LIMIT, from each rank in order. */
s3ckpt_status meet_gather(s3ckpt_root *root, const void *mine, void *all, size_t size,
                          const struct call *call);

#endif
