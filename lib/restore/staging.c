#include "restore/staging.h"

#include <string.h>

static s3ckpt_status await_copies(struct staging *staging, s3ckpt_error *error)
{
    struct engine *engine = staging->engine;
    double began = clock_now();
    for (; staging->devices; staging->devices &= staging->devices - 1)
        TRY(device_finish(engine->devices, __builtin_ctzll(staging->devices),
                          engine->options->timeout_seconds, error));
    staging->waited += clock_now() - began;
    return S3CKPT_OK;
}

static s3ckpt_status drain(struct staging *staging, s3ckpt_error *error)
{
    TRY(await_copies(staging, error));
    staging->used = 0;
    return S3CKPT_OK;
}

/* Gives up the block after a failure, when copies may still be reading it. */
static void abandon(struct staging *staging)
{
    struct engine *engine = staging->engine;
    bool settled = true;
    for (; staging->devices; staging->devices &= staging->devices - 1)
        settled &= device_settle(engine->devices, __builtin_ctzll(staging->devices),
                                 MIN(engine->options->timeout_seconds, 30));
    if (settled)
        pool_give(engine->pool, staging->block);
    else
        pool_forfeit(engine->pool);
    staging->block = NULL;
}

s3ckpt_status staging_room(struct staging *staging, size_t size, char **room, const struct call *call)
{
    struct pool *pool = staging->engine->pool;
    if (!staging->block)
        TRY(pool_take(pool, &staging->block, call->cancel, call->error));
    s3ckpt_status status =
        size > pool_block_size(pool) - staging->used ? drain(staging, call->error) : S3CKPT_OK;
    if (status) {
        abandon(staging);
        return status;
    }
    *room = staging->block + staging->used;
    staging->used += size;
    return S3CKPT_OK;
}

static s3ckpt_status use_device(struct staging *staging, int device, s3ckpt_error *error)
{
    struct engine *engine = staging->engine;
    uint64_t bit = UINT64_C(1) << device;
    /* A copy from pageable memory may block in the driver, with no deadline, behind the trainer's stream. */
    if (!(staging->devices & bit) && !pool_is_pinned(engine->pool))
        TRY(device_finish(engine->devices, device, engine->options->timeout_seconds, error));
    staging->devices |= bit;
    return S3CKPT_OK;
}

static s3ckpt_status place(struct staging *staging, const struct read_target *target,
                           const struct moves *moves, s3ckpt_error *error)
{
    if (target->device != DEVICE_HOST)
        TRY(use_device(staging, target->device, error));
    return view_move(&target->view, CHUNK_TO_VIEW, moves, staging->engine->devices, target->device,
                     staging->uncached, &staging->engine->watchdog, NULL, error);
}

/*
 * Sends a chunk to a permuted tensor in the GPU's own order. The chunk's place is the only pinned memory at
 * hand, so it is reordered there, and put back afterwards for any other target.
 */
static s3ckpt_status place_permuted(struct staging *staging, const struct read_target *target,
                                    const struct origin *origin, const struct read *read, char *raw,
                                    s3ckpt_error *error)
{
    TRY(await_copies(staging, error));
    struct scratch *scratch = scratch_take(&staging->engine->scratches);
    if (!scratch)
        return fail_memory(error);
    size_t size = read->chunk.raw_size;
    memcpy(scratch->raw, raw, size);
    struct moves moves;
    view_moves(&target->view, CHUNK_TO_VIEW, &origin->piece, read->start, size, scratch->raw, &moves);
    uint64_t middle = (uintptr_t)raw;
    for (struct transfer *move = moves.items; move < moves.items + moves.count; move++) {
        struct transfer link, shuffle;
        transfer_split(move, DEVICE_IS_TARGET, middle, &link, &shuffle);
        transfer_on_host(&shuffle);
        middle += transfer_bytes(move);
        *move = link;
    }
    s3ckpt_status status = place(staging, target, &moves, error);
    if (!status)
        status = await_copies(staging, error);
    if (!status)
        memcpy(raw, scratch->raw, size);
    scratch_give(&staging->engine->scratches, scratch);
    return status;
}

s3ckpt_status staging_place(struct staging *staging, const struct origin *origin, const struct read *read,
                            const char *raw, s3ckpt_error *error)
{
    const struct read_target *target = origin->target;
    if (!target)
        return S3CKPT_OK;
    s3ckpt_status status;
    if (target->device != DEVICE_HOST && view_is_permuted(&target->view)) {
        status =
            place_permuted(staging, target, origin, read, staging->block + (raw - staging->block), error);
    } else {
        struct moves moves;
        view_moves(&target->view, CHUNK_TO_VIEW, &origin->piece, read->start, read->chunk.raw_size, raw,
                   &moves);
        status = place(staging, target, &moves, error);
    }
    if (status)
        error_prepend(error, "\"%s\": ", origin->name);
    return status;
}

s3ckpt_status staging_end(struct staging *staging, s3ckpt_error *error)
{
    if (!staging->block)
        return S3CKPT_OK;
    s3ckpt_status status = drain(staging, error);
    if (status)
        abandon(staging);
    else
        pool_give(staging->engine->pool, staging->block);
    return status;
}
