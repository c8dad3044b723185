#include "restore/stage.h"

#include "base/clock.h"
#include "pipeline/pool.h"

static s3ckpt_status drain(struct stage *stage, s3ckpt_error *error)
{
    s3ckpt_root *root = stage->root;
    double began = clock_now();
    for (; stage->devices; stage->devices &= stage->devices - 1)
        TRY(device_finish(root->devices, __builtin_ctzll(stage->devices), root->options.timeout_seconds,
                          error));
    stage->used = 0;
    stage->waited += clock_now() - began;
    return S3CKPT_OK;
}

/* After a failure, which leaves it unknown whether copies still read the block. */
static void abandon(struct stage *stage)
{
    s3ckpt_root *root = stage->root;
    bool settled = true;
    for (; stage->devices; stage->devices &= stage->devices - 1)
        settled &= device_settle(root->devices, __builtin_ctzll(stage->devices),
                                 MIN(root->options.timeout_seconds, 30));
    if (settled)
        pool_give(root->pool, stage->block);
    else
        pool_forfeit(root->pool);
    stage->block = NULL;
}

s3ckpt_status stage_room(struct stage *stage, size_t size, char **room, const struct call *call)
{
    struct pool *pool = stage->root->pool;
    if (!stage->block)
        TRY(pool_take(pool, &stage->block, call->cancel, call->error));
    s3ckpt_status status = size > pool_block_size(pool) - stage->used ? drain(stage, call->error) : S3CKPT_OK;
    if (status) {
        abandon(stage);
        return status;
    }
    *room = stage->block + stage->used;
    stage->used += size;
    return S3CKPT_OK;
}

static s3ckpt_status use_device(struct stage *stage, int device, s3ckpt_error *error)
{
    s3ckpt_root *root = stage->root;
    uint64_t bit = UINT64_C(1) << device;
    /* A copy from pageable memory may block in the driver, with no deadline, behind the trainer's stream. */
    if (!(stage->devices & bit) && !pool_is_pinned(root->pool))
        TRY(device_finish(root->devices, device, root->options.timeout_seconds, error));
    stage->devices |= bit;
    return S3CKPT_OK;
}

s3ckpt_status stage_place(struct stage *stage, const struct origin *origin, const struct read *read,
                          const char *raw, s3ckpt_error *error)
{
    const struct target *target = origin->target;
    if (!target)
        return S3CKPT_OK;
    if (target->device != DEVICE_HOST)
        TRY(use_device(stage, target->device, error));
    struct moves moves;
    view_moves(&target->view, CHUNK_TO_VIEW, &origin->piece, read->start, read->chunk.raw_size, raw, &moves);
    s3ckpt_status status = view_move(&target->view, CHUNK_TO_VIEW, &moves, stage->root->devices,
                                     target->device, false, &stage->root->watchdog, NULL, error);
    if (status)
        error_prepend(error, "\"%s\": ", origin->name);
    return status;
}

s3ckpt_status stage_end(struct stage *stage, s3ckpt_error *error)
{
    if (!stage->block)
        return S3CKPT_OK;
    s3ckpt_status status = drain(stage, error);
    if (status)
        abandon(stage);
    else
        pool_give(stage->root->pool, stage->block);
    return status;
}
