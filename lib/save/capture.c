#include "save/capture.h"

#include "codec/crc64.h"
#include "save/schedule.h"

static s3ckpt_status for_devices(const s3ckpt_job *job, uint64_t devices, void *stream,
                                 s3ckpt_status (*order)(struct devices *, int, void *, s3ckpt_error *),
                                 s3ckpt_error *error)
{
    for (int device = 0; device < DEVICE_LIMIT; device++)
        if (devices >> device & 1)
            TRY(order(job->engine->devices, device, stream, error));
    return S3CKPT_OK;
}

static size_t *copies_under_way(s3ckpt_job *job, enum phase phase)
{
    return phase == PHASE_HOST        ? &job->capture.host_copies
           : phase == PHASE_CALLBACKS ? &job->capture.callback_copies
                                      : &job->capture.device_copies;
}

static void copy_ended(struct batch *batch, bool copied)
{
    s3ckpt_job *job = batch->job;
    pthread_mutex_lock(&job->lock);
    if (job->detached)
        pool_give(job->engine->pool, batch->block);
    else
        batch->with_copiers = false;
    --*copies_under_way(job, batch->plan->phase);
    if (copied)
        batch->state = BATCH_CAPTURED;
    job_end_task(job);
}

/*
 * True if one copy can take both slices. They must be of one tensor, since a copy must stay within one
 * allocation.
 */
static bool follows(const struct slice *before, const struct slice *next)
{
    return next->source == before->source && !next->probe && !before->probe;
}

static s3ckpt_status run_moves(s3ckpt_job *job, const struct source *source, const struct moves *moves,
                               bool uncached, s3ckpt_error *error)
{
    s3ckpt_status status = view_move(&source->item.view, VIEW_TO_CHUNK, moves, job->engine->devices,
                                     source->device, uncached, &job->engine->watchdog, &job->stop, error);
    if (status)
        error_prepend(error, "\"%s\": ", source->item.name);
    return status;
}

/* Copies the samples of a box to its staging block. Those of a dense box come in one strided copy. */
static s3ckpt_status copy_probe(s3ckpt_job *job, const struct slice *slice, s3ckpt_error *error)
{
    const struct view *view = &slice->source->item.view;
    const struct probe *probe = &slice->source->role.probe;
    int64_t item_size = (int64_t)view->item_size, size = probe->length * item_size;
    struct moves moves;
    if (view_is_dense(view)) {
        moves.count = 1;
        moves.items[0] = (struct transfer){.to = (uintptr_t)slice->bytes,
                                           .from = view->address,
                                           .run = (size_t)size,
                                           .ndim = 1,
                                           .count = {probe->count},
                                           .to_stride = {size},
                                           .from_stride = {probe->spacing * item_size}};
        return run_moves(job, slice->source, &moves, false, error);
    }
    for (int64_t i = 0; i < probe->count; i++) {
        view_moves(view, VIEW_TO_CHUNK, &view->box, i * probe->spacing, (size_t)size, slice->bytes + i * size,
                   &moves);
        TRY(run_moves(job, slice->source, &moves, false, error));
    }
    return S3CKPT_OK;
}

static s3ckpt_status copy_slices(struct batch *batch, s3ckpt_error *error)
{
    s3ckpt_job *job = batch->job;
    bool in_place = job->blocking && batch->plan->phase == PHASE_HOST;
    struct slice *next = batch->slices, *end = next + batch->plan->slice_count;
    while (next < end) {
        struct slice *slice = next++;
        const struct view *view = &slice->source->item.view;
        const struct box *piece = &slice->source->role.piece;
        size_t size = slice->chunk.raw_size;
        slice->bytes = in_place && !slice->probe ? view_run(view, piece, slice->start, size) : NULL;
        if (slice->bytes)
            continue;
        slice->bytes = batch->block + slice->block_offset;
        if (slice->probe) {
            TRY(copy_probe(job, slice, error));
            continue;
        }
        /* A GPU's queue has room for only so many copies, and each has a fixed cost. */
        for (; batch->plan->device != DEVICE_HOST && next < end && follows(next - 1, next); next++) {
            next->bytes = slice->bytes + size;
            size += next->chunk.raw_size;
        }
        struct moves moves;
        view_moves(view, VIEW_TO_CHUNK, piece, slice->start, size, slice->bytes, &moves);
        TRY(run_moves(job, slice->source, &moves, !job->blocking, error));
    }
    return S3CKPT_OK;
}

static void count_memory_reader(s3ckpt_job *job, enum phase phase, int change)
{
    LOCKED(&job->lock);
    if (phase != PHASE_CALLBACKS)
        job->capture.memory_readers += (size_t)change;
}

/* Checksums bytes that cannot be read where they lie, because they are strided or come from a callback. */
static s3ckpt_status scan_by_copying(struct scan *scan, s3ckpt_error *error)
{
    const struct view *view = &scan->source->item.view;
    struct scratch *scratch = scratch_take(&scan->job->engine->scratches);
    s3ckpt_status status = scratch ? S3CKPT_OK : fail_memory(error);
    for (size_t done = 0; !status && done < scan->size; done += CHUNK_MAX) {
        size_t size = MIN(scan->size - done, CHUNK_MAX);
        struct moves moves;
        view_moves(view, VIEW_TO_CHUNK, &view->box, scan->start + (int64_t)(done / view->item_size), size,
                   scratch->raw, &moves);
        status = run_moves(scan->job, scan->source, &moves, false, error);
        if (!status)
            scan->crc64 = crc64(scan->crc64, scratch->raw, size);
    }
    scratch_give(&scan->job->engine->scratches, scratch);
    return status;
}

static void run_scan(struct task *task)
{
    struct scan *scan = CONTAINER_OF(task, struct scan, task);
    s3ckpt_job *job = scan->job;
    const struct view *view = &scan->source->item.view;
    count_memory_reader(job, scan->source->phase, 1);
    if (job_going(job)) {
        s3ckpt_error error;
        const void *run = view_run(view, &view->box, scan->start, scan->size);
        if (run) {
            watchdog_enter(&job->engine->watchdog, WATCHED_MEMORY);
            scan->crc64 = crc64(0, run, scan->size);
            watchdog_leave(&job->engine->watchdog, WATCHED_MEMORY);
        } else if (scan_by_copying(scan, &error) != S3CKPT_OK) {
            job_fail(job, &error);
        }
    }
    count_memory_reader(job, scan->source->phase, -1);
    pthread_mutex_lock(&job->lock);
    job->capture.scans_with_copiers--;
    --*copies_under_way(job, scan->source->phase);
    job_end_task(job);
}

static void copy_on_host(struct task *task)
{
    struct batch *batch = CONTAINER_OF(task, struct batch, task);
    s3ckpt_error error;
    count_memory_reader(batch->job, batch->plan->phase, 1);
    bool copied = job_going(batch->job);
    if (copied && copy_slices(batch, &error) != S3CKPT_OK) {
        job_fail(batch->job, &error);
        copied = false;
    }
    count_memory_reader(batch->job, batch->plan->phase, -1);
    copy_ended(batch, copied);
}

/*
 * The error is recorded first, since the flag cuts other waits short, and their timeouts must not pass for
 * the cause.
 */
static void fail_device(s3ckpt_job *job, const s3ckpt_error *error)
{
    job_fail(job, error);
    atomic_store(&job->device_failed, true);
}

static void await_gpu(struct task *task)
{
    struct batch *batch = CONTAINER_OF(task, struct batch, task);
    s3ckpt_job *job = batch->job;
    s3ckpt_error error;
    double seconds = atomic_load(&job->device_failed) ? 0 : job->engine->options->timeout_seconds;
    bool copied = device_wait(job->engine->devices, batch->mark, seconds, &error) == S3CKPT_OK;
    if (!copied)
        fail_device(job, &error);
    copy_ended(batch, copied);
}

static s3ckpt_status take_block(s3ckpt_job *job, struct batch *batch, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    pthread_mutex_lock(&job->lock);
    while (!status && !job_may_capture(job))
        status = cancel_wait(&job->stop, &job->changed, &job->lock, error);
    if (!status && !(batch->block = pool_try(job->engine->pool))) {
        job->capture.pool_exhausted = true;
        job_schedule(job);
    }
    pthread_mutex_unlock(&job->lock);
    return status || batch->block ? status : pool_take(job->engine->pool, &batch->block, &job->stop, error);
}

static s3ckpt_status submit_copies(struct batch *batch, s3ckpt_error *error)
{
    const struct engine *engine = batch->job->engine;
    int device = batch->plan->device;
    /* A copy to pageable memory blocks in the driver, with no deadline, behind the trainer's stream. */
    if (!pool_is_pinned(engine->pool))
        TRY(device_finish(engine->devices, device, engine->options->timeout_seconds, error));
    TRY(copy_slices(batch, error));
    return device_mark(engine->devices, device, &batch->mark, error);
}

static s3ckpt_status capture_batch(s3ckpt_job *job, struct batch *batch, s3ckpt_error *error)
{
    bool on_device = batch->plan->device != DEVICE_HOST;
    TRY(cancel_check(&job->stop, error));
    TRY(take_block(job, batch, error));
    if (on_device) {
        s3ckpt_status status = submit_copies(batch, error);
        if (status) {
            fail_device(job, error);
            return status;
        }
    }
    LOCKED(&job->lock);
    ++*copies_under_way(job, batch->plan->phase);
    job->capture.submitted++;
    batch->with_copiers = !on_device;
    job_submit(job, on_device ? job->saver->gpu_wait : job->saver->copiers, &batch->task,
               on_device ? await_gpu : copy_on_host);
    job_schedule(job);
    return S3CKPT_OK;
}

/* Submits the scans, from *next on, that are planned before this batch. */
static void submit_scans(s3ckpt_job *job, size_t *next, size_t batch)
{
    for (; *next < job->scan_count && job->plan.scans.items[*next].before_batch <= batch; ++*next) {
        struct scan *scan = &job->plan.scans.items[*next];
        scan->job = job;
        pthread_mutex_lock(&job->lock);
        job->capture.scans_with_copiers++;
        job_submit(job, job->saver->copiers, &scan->task, run_scan);
        pthread_mutex_unlock(&job->lock);
    }
}

static void capture_run(struct task *task)
{
    s3ckpt_job *job = CONTAINER_OF(task, s3ckpt_job, capture_task);
    s3ckpt_error error;
    size_t next_scan = 0;
    for (size_t i = 0; i < job->batch_count; i++) {
        submit_scans(job, &next_scan, i);
        if (capture_batch(job, &job->batches[i], &error) != S3CKPT_OK) {
            job_fail(job, &error);
            break;
        }
    }
    submit_scans(job, &next_scan, SIZE_MAX);
    pthread_mutex_lock(&job->lock);
    job->capture.submitted = job->batch_count;
    job_end_task(job);
}

static void hurry(s3ckpt_job *job)
{
    LOCKED(&job->lock);
    job->capture.hurried = true;
    pthread_cond_broadcast(&job->changed);
}

static bool is_captured(const s3ckpt_job *job)
{
    return job->capture.done;
}

s3ckpt_status capture_follow(s3ckpt_job *job, void *stream, s3ckpt_error *error)
{
    return for_devices(job, job->plan.devices, stream, device_follow, error);
}

/*
 * Makes the stream wait for the snapshot. The host first waits until the copies are submitted, since a stream
 * can only wait for work that has been queued.
 */
static s3ckpt_status order_after(s3ckpt_job *job, bool (*submitted)(const s3ckpt_job *), uint64_t devices,
                                 void *stream, struct cancel *cancel, s3ckpt_error *error)
{
    pthread_mutex_lock(&job->lock);
    s3ckpt_status status = job_await(job, submitted, cancel, error);
    bool captured = job->capture.done;
    pthread_mutex_unlock(&job->lock);
    s3ckpt_error cause;
    if (captured || for_devices(job, devices, stream, device_lead, &cause) == S3CKPT_OK)
        return status;

    log_print(&job->engine->log, S3CKPT_LOG_WARNING,
              "the stream cannot wait for the snapshot, so the host does: %s", cause.message);
    hurry(job);
    pthread_mutex_lock(&job->lock);
    s3ckpt_status waited = job_await(job, is_captured, cancel, error);
    pthread_mutex_unlock(&job->lock);
    return status ? status : waited;
}

void capture_start(s3ckpt_job *job)
{
    /* This capture queues behind those of earlier saves, so their copies must no longer be paced. */
    for (s3ckpt_job *earlier = job->saver->jobs; earlier != job; earlier = earlier->next)
        hurry(earlier);
    LOCKED(&job->lock);
    for (size_t i = 0; i < job->scan_count; i++)
        ++*copies_under_way(job, job->plan.scans.items[i].source->phase);
    job_submit(job, job->saver->capture, &job->capture_task, capture_run);
    job_schedule(job);
}

s3ckpt_status capture_await_early(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error)
{
    return order_after(job, job_may_return, job->early_devices, stream, cancel, error);
}

s3ckpt_status capture_fence(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error)
{
    hurry(job);
    return order_after(job, job_may_fence, job->devices, stream, cancel, error);
}

bool capture_detach(s3ckpt_job *job)
{
    if (watchdog_check(&job->engine->watchdog, NULL) == S3CKPT_OK)
        return false;
    LOCKED(&job->lock);
    size_t with_copiers = job->capture.scans_with_copiers;
    for (size_t i = 0; i < job->batch_count; i++)
        with_copiers += job->batches[i].with_copiers;
    bool detached = job->detached = job->tasks && job->tasks == with_copiers && !job->capture.memory_readers;
    if (detached)
        atomic_fetch_add(&job->owners, (int)job->tasks);
    return detached;
}

void capture_end(s3ckpt_job *job)
{
    struct engine *engine = job->engine;
    bool settled = true;
    for (int device = 0; atomic_load(&job->device_failed) && device < DEVICE_LIMIT; device++)
        if (job->devices >> device & 1)
            settled &= device_settle(engine->devices, device, MIN(engine->options->timeout_seconds, 30));
    for (size_t i = 0; i < job->batch_count; i++) {
        struct batch *batch = &job->batches[i];
        if (batch->with_copiers)
            continue;
        if (batch->block && !settled && batch->plan->device != DEVICE_HOST)
            pool_forfeit(engine->pool);
        else if (batch->block)
            pool_give(engine->pool, batch->block);
        batch->block = NULL;
    }
    LOCKED(&job->lock);
    job->capture.done = !job->tasks;
    pthread_cond_broadcast(&job->changed);
}
