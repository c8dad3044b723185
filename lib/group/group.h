/*
 * A group runs collectives on host memory among a root's ranks. They run only on the trainer's thread, inside
 * calls that every rank makes, and each has a deadline. After one has failed the ranks may be out of step, so
 * all later ones fail at once.
 */
#ifndef GROUP_GROUP_H
#define GROUP_GROUP_H

#include "base/call.h"

struct group;

struct group_ops {
    s3ckpt_status (*broadcast)(struct group *, void *data, size_t size, int from_rank, const struct call *);
    /* `all` receives `size` bytes from each rank, in rank order. This is NULL if the group cannot gather. */
    s3ckpt_status (*all_gather)(struct group *, const void *mine, void *all, size_t size,
                                const struct call *);
    void (*close)(struct group *);
};

/* An implementation embeds this as its first member. */
struct group {
    const struct group_ops *ops;
    int rank, world_size;
};

s3ckpt_status group_open_nccl(struct group **group, void *comm, double timeout_seconds, s3ckpt_error *error);
s3ckpt_status group_open_callbacks(struct group **group, const s3ckpt_collective *collective, int rank,
                                   int world_size, s3ckpt_error *error);

#define group_fail_broken(error)                                                                             \
    fail(error, S3CKPT_DEVICE,                                                                               \
         "an earlier collective failed and left the ranks out of step. Restart the job.")

#endif
