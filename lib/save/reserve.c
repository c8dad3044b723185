#include "save/reserve.h"

#include "root.h"
#include "save/schedule.h"
#include "save/stream.h"

static int first_device(const struct save_plan *plan)
{
    return plan->devices ? __builtin_ctzll(plan->devices) : DEVICE_HOST;
}

static size_t blocks_still_needed(s3ckpt_job *job)
{
    LOCKED(&job->lock);
    return job->state <= JOB_UPLOADING ? job->batch_count - job->stream.blocks_released : 0;
}

/* Room for the whole shard lets the trainer go on sooner. A blocking save needs only a window of blocks. */
s3ckpt_status reserve_blocks(s3ckpt_job *job, s3ckpt_error *error)
{
    struct engine *engine = job->engine;
    const struct save_plan *plan = &job->plan;
    size_t window = window_for(engine->pool, stream_part_size(engine, plan->bytes),
                               engine_peak_connections(engine, plan->bytes));
    size_t wanted = job->blocking ? MIN(plan->batches.count, window) : plan->batches.count;
    /* A blocking save waits for the earlier ones in any case, and an urgent one cancels them. */
    if (wanted && !job->blocking && !job->urgent)
        for (s3ckpt_job *earlier = job->saver->jobs; earlier != job; earlier = earlier->next)
            wanted += blocks_still_needed(earlier);
    return pool_grow(engine->pool, wanted, first_device(plan), &job->pool_blocks, error);
}

static s3ckpt_status reserve_ahead(struct engine *engine, const struct save_plan *plan, uint64_t more_bytes,
                                   s3ckpt_error *error)
{
    size_t block_size = pool_block_size(engine->pool), blocks;
    /* One block more allows for the padding between tensors. */
    size_t more = more_bytes ? (more_bytes - 1) / block_size + 2 : 0;
    TRY(pool_grow(engine->pool, plan->batches.count + more, first_device(plan), &blocks, error));
    pool_warm(engine->pool);
    return S3CKPT_OK;
}

s3ckpt_status s3ckpt_reserve_ahead(s3ckpt_root *root, const s3ckpt_state *state, uint64_t more_bytes,
                                   s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    SCOPED(save_plan_free) struct save_plan plan = {0};
    TRY(save_plan_make(&plan, state, &root->engine, DEVICE_HOST, root->options.incremental, error));
    return reserve_ahead(&root->engine, &plan, more_bytes, error);
}

s3ckpt_status s3ckpt_reserve(s3ckpt_root *root, const s3ckpt_state *state, s3ckpt_error *error)
{
    TRY(s3ckpt_reserve_ahead(root, state, 0, error));
    pool_settle(root->engine.pool);
    pool_warn_if_pageable(root->engine.pool, NULL);
    return S3CKPT_OK;
}

void root_expect_saves(s3ckpt_root *root, const s3ckpt_state *state)
{
    SCOPED(save_plan_free) struct save_plan plan = {0};
    s3ckpt_error ignored;
    if (device_may_be_in_use() &&
        save_plan_make(&plan, state, &root->engine, DEVICE_HOST, root->options.incremental, &ignored) ==
            S3CKPT_OK &&
        plan.devices)
        reserve_ahead(&root->engine, &plan, 0, &ignored);
}

/* Finds the batches that `room` bytes of spare memory take, from *first to the last, and returns their span.
 */
static uint64_t fit_batches(const struct save_plan *plan, size_t block_size, uint64_t room, size_t *first)
{
    uint64_t span = 0;
    for (*first = plan->batches.count; *first; --*first) {
        const struct batch_plan *batch = &plan->batches.items[*first - 1];
        uint64_t more = span ? block_size : batch->size;
        if (batch->phase != PHASE_SPARE || more > room - span)
            break;
        span += more;
    }
    return span;
}

s3ckpt_status s3ckpt_spare_size(s3ckpt_root *root, const s3ckpt_state *state, int device, uint64_t *size,
                                s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    if (!size || device < 0 || device >= DEVICE_LIMIT)
        return fail(error, S3CKPT_INVALID, "the device must be from 0 to %d, and the size not NULL",
                    DEVICE_LIMIT - 1);
    SCOPED(save_plan_free) struct save_plan plan = {0};
    size_t first;
    TRY(save_plan_make(&plan, state, &root->engine, device, root->options.incremental, error));
    *size = fit_batches(&plan, pool_block_size(root->engine.pool), UINT64_MAX, &first);
    return S3CKPT_OK;
}

s3ckpt_status reserve_find_spare(s3ckpt_job *job, const s3ckpt_save_options *options, s3ckpt_error *error)
{
    struct spare spare = {options->spare, options->spare_size, DEVICE_HOST};
    job->spare = (struct spare){.device = DEVICE_HOST};
    if (!spare.data && !spare.size)
        return S3CKPT_OK;
    if (spare.size > UINTPTR_MAX - (uintptr_t)spare.data)
        return fail(error, S3CKPT_INVALID, "spare_size is out of range");
    if (device_locate(job->engine->devices, spare.data, spare.size, &spare.device, error) != S3CKPT_OK) {
        error_prepend(error, "the spare memory: ");
        return error->status;
    }
    if (spare.device == DEVICE_HOST)
        return fail(error, S3CKPT_INVALID, "spare and spare_size must give at least one byte of GPU memory");
    if (!job->blocking)
        job->spare = spare;
    return S3CKPT_OK;
}

static s3ckpt_status check_apart(const struct spare *spare, const struct source *source, s3ckpt_error *error)
{
    const struct view *view = &source->item.view;
    uint64_t span;
    if (source->phase == PHASE_SPARE && view_span(view, &span) && spare_overlaps(spare, view->address, span))
        return fail(error, S3CKPT_INVALID, "\"%s\" lies in the spare memory, which the save would overwrite",
                    source->item.name);
    return S3CKPT_OK;
}

s3ckpt_status reserve_place_batches(s3ckpt_job *job, s3ckpt_error *error)
{
    const struct save_plan *plan = &job->plan;
    FOR_EACH (const struct source, source, plan->sources)
        TRY(check_apart(&job->spare, source, error));
    size_t block_size = pool_block_size(job->engine->pool), first;
    job->report.spare_bytes = fit_batches(plan, block_size, job->spare.size, &first);
    for (size_t i = 0; i < plan->batches.count; i++) {
        int device = plan->batches.items[i].device;
        if (i >= first)
            job->batches[i].spare = job->spare.data + (i - first) * block_size;
        else if (device != DEVICE_HOST)
            job->fenced_devices |= UINT64_C(1) << device;
    }
    job->spare_batches = plan->batches.count - first;
    return S3CKPT_OK;
}
