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
