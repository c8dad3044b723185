/* This group runs the collectives that the trainer supplies as callbacks. */
#include <stdlib.h>

#include "base/size.h"
#include "group/group.h"

struct callback_group {
    struct group group;
    s3ckpt_collective collective;
    bool broken;
};

static s3ckpt_status check(struct callback_group *self, int result, const char *name, s3ckpt_error *error)
{
    self->broken = result != 0;
    if (self->broken)
        return fail(
            error, S3CKPT_DEVICE,
            "the trainer's %s returned %d on rank %d. Check that every rank is alive and makes this call.",
            name, result, self->group.rank);
    return S3CKPT_OK;
}

static s3ckpt_status broadcast(struct group *group, void *data, size_t size, int from_rank,
                               const struct call *call)
{
    struct callback_group *self = CONTAINER_OF(group, struct callback_group, group);
    if (self->broken)
        return group_fail_broken(call->error);
    int result = size ? self->collective.broadcast(self->collective.user, data, size, from_rank) : 0;
    return check(self, result, "broadcast", call->error);
}

static s3ckpt_status all_gather(struct group *group, const void *mine, void *all, size_t size,
                                const struct call *call)
{
    struct callback_group *self = CONTAINER_OF(group, struct callback_group, group);
    if (self->broken)
        return group_fail_broken(call->error);
    int result = size ? self->collective.all_gather(self->collective.user, mine, all, size) : 0;
    return check(self, result, "all_gather", call->error);
}

static void close_group(struct group *group)
{
    free(CONTAINER_OF(group, struct callback_group, group));
}

s3ckpt_status group_open_callbacks(struct group **group, const s3ckpt_collective *collective, int rank,
                                   int world_size, s3ckpt_error *error)
{
    static const struct group_ops gathering = {broadcast, all_gather, close_group};
    static const struct group_ops broadcasting = {broadcast, NULL, close_group};
    *group = NULL;
    s3ckpt_collective copy;
    TRY(options_copy(&copy, sizeof copy, collective, "s3ckpt_collective", error));
    if (!copy.broadcast)
        return fail(error, S3CKPT_INVALID, "s3ckpt_collective needs a broadcast function");
    struct callback_group *self = malloc(sizeof *self);
    if (!self)
        return fail_memory(error);
    *self = (struct callback_group){.group = {copy.all_gather ? &gathering : &broadcasting, rank, world_size},
                                    .collective = copy};
    *group = &self->group;
    return S3CKPT_OK;
}
