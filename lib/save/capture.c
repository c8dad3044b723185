#include "save/capture.h"

#include "codec/crc64.h"
#include "save/copy.h"
#include "save/schedule.h"

/* A trainer that waits this long for uploads to free staging memory is told. */
#define NOTABLE_WAIT_SECONDS 1.0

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
        status = copy_moves(scan->job, scan->source, &moves, error);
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
    if (copied && copy_from_host(batch, &error) != S3CKPT_OK) {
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

static void reorder(struct task *task)
{
    struct batch *batch = CONTAINER_OF(task, struct batch, task);
    s3ckpt_job *job = batch->job;
    s3ckpt_error error;
    bool ordered = copy_reorder(batch, &error) == S3CKPT_OK;
    if (!ordered)
        job_fail(job, &error);
    pthread_mutex_lock(&job->lock);
    if (ordered)
        batch->state = BATCH_CAPTURED;
    job_end_task(job);
}

static void await_gpu(struct task *task)
{
    struct batch *first = CONTAINER_OF(task, struct batch, task);
    s3ckpt_job *job = first->job;
    s3ckpt_error error;
    double seconds = atomic_load(&job->device_failed) ? 0 : job->engine->options->timeout_seconds;
    bool copied = device_wait(job->engine->devices, first->mark, seconds, &error) == S3CKPT_OK;
    if (!copied)
        fail_device(job, &error);
    pthread_mutex_lock(&job->lock);
    job->capture.device_copies -= first->marked;
    for (struct batch *batch = first; copied && batch < first + first->marked; batch++) {
        if (batch->permuted)
            job_submit(job, job->engine->compute, &batch->task, reorder);
        else
            batch->state = BATCH_CAPTURED;
    }
    job_end_task(job);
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
    if (status || batch->block)
        return status;
    double began = clock_now();
    status = pool_take(job->engine->pool, &batch->block, &job->stop, error);
    _Atomic double *starved = &job->saver->starved_seconds;
    atomic_store(starved, atomic_load(starved) + clock_now() - began);
    return status;
}

/*
 * While copies are not paced, the batches that follow take the neighbouring blocks, and share the first one's
 * copies and mark. A stream's queue holds only some 1,000 operations, beyond which the fence blocks the host.
 */
static size_t take_neighbours(s3ckpt_job *job, struct batch *first)
{
    LOCKED(&job->lock);
    struct batch *next = first + 1;
    while (!job->blocking && next < job->batches + job->batch_count &&
           next->plan->device == first->plan->device && !next->spare == !first->spare &&
           !job_is_paced(job, (size_t)(next - job->batches)) &&
           (next->block = pool_try_after(job->engine->pool, next[-1].block)))
        next++;
    return (size_t)(next - first);
}

static s3ckpt_status submit_copies(struct batch *batch, s3ckpt_error *error)
{
    s3ckpt_job *job = batch->job;
    const struct engine *engine = job->engine;
    int device = batch->plan->device;
    double seconds = engine->options->timeout_seconds;
    struct cancel patience = {.deadline = clock_now() + seconds, .parent = &job->stop};
    if (pool_await_pinned(engine->pool, batch->block, &patience, error) != S3CKPT_OK) {
        TRY(cancel_check(&job->stop, error));
        return fail(error, S3CKPT_TIMEOUT, "the driver of GPU %d did not pin the staging buffers within %g s",
                    device, seconds);
    }
    /* A copy to pageable memory blocks in the driver, with no deadline, behind the trainer's stream. */
    if (!pool_is_pinned(engine->pool))
        TRY(device_finish(engine->devices, device, seconds, error));
    batch->marked = take_neighbours(job, batch);
    TRY(copy_from_gpu(batch, batch->marked, error));
    return device_mark(engine->devices, device, &batch->mark, error);
}

/* Begins to copy this batch, and perhaps some after it. It adds their number to *next. */
static s3ckpt_status capture_batches(s3ckpt_job *job, size_t *next, s3ckpt_error *error)
{
    struct batch *batch = &job->batches[*next];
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
    size_t count = on_device ? batch->marked : 1;
    *copies_under_way(job, batch->plan->phase) += count;
    job->capture.submitted = *next += count;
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
    for (size_t next = 0; next < job->batch_count;) {
        submit_scans(job, &next_scan, next);
        if (capture_batches(job, &next, &error) != S3CKPT_OK) {
            /* No mark may follow the copies into the spare memory, so the GPU must settle before the end. */
            (job->spare.size ? fail_device : job_fail)(job, &error);
            break;
        }
    }
    submit_scans(job, &next_scan, SIZE_MAX);
    pthread_mutex_lock(&job->lock);
    job->capture.submitted = job->batch_count;
    job_end_task(job);
}

static void hurry(s3ckpt_job *job, size_t batches)
{
    LOCKED(&job->lock);
    job->capture.hurried = MAX(job->capture.hurried, batches);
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

/* Waits on the trainer's thread for `awaited`, and charges to `job` the time for which uploads held that up.
 */
static s3ckpt_status await_submission(s3ckpt_job *job, s3ckpt_job *awaited,
                                      bool (*submitted)(const s3ckpt_job *), struct cancel *cancel,
                                      s3ckpt_error *error)
{
    struct saver *saver = job->saver;
    double began = clock_now(), starved = atomic_load(&saver->starved_seconds);
    pthread_mutex_lock(&awaited->lock);
    bool waits = awaited->state != JOB_ENDED && !submitted(awaited);
    s3ckpt_status status = job_await(awaited, submitted, cancel, error);
    starved = MIN(atomic_load(&saver->starved_seconds) - starved, clock_now() - began);
    if (waits)
        job->report.store_wait_seconds += starved;
    pthread_mutex_unlock(&awaited->lock);
    if (waits && starved >= NOTABLE_WAIT_SECONDS && !saver->warned_of_waiting) {
        saver->warned_of_waiting = true;
        log_print(&job->engine->log, S3CKPT_LOG_WARNING,
                  "training waited %.1f s for the store, since the save of %s did not fit in the %.0f MiB of "
                  "staging "
                  "memory beside what was still being uploaded; raise memory_budget, or save less often",
                  starved, job->commit.name,
                  (double)(job->pool_blocks * pool_block_size(job->engine->pool)) / MIB);
    }
    return status;
}

s3ckpt_status capture_into_spare(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error)
{
    /* The lane keeps its order, so the copies out of this memory need only be queued ahead of ours. */
    for (s3ckpt_job *earlier = job->saver->jobs; earlier != job; earlier = earlier->next)
        if (spare_overlaps(&earlier->spare, (uintptr_t)job->spare.data, job->spare.size)) {
            hurry(earlier, SIZE_MAX);
            TRY(await_submission(job, earlier, job_is_submitted, cancel, error));
        }
    struct batch *first = job->batches + job->batch_count - job->spare_batches;
    s3ckpt_error cause;
    if (copy_to_spare(first, job->spare_batches, &cause) == S3CKPT_OK &&
        device_lead(job->engine->devices, job->spare.device, stream, &cause) == S3CKPT_OK)
        return S3CKPT_OK;
    /* cuda.h lets a strided copy within a GPU fail for its pitch. If the GPU is broken, the next copy says
     * so. */
    log_warn(&job->engine->log, &job->commit.warnings,
             "the snapshot goes straight to the host, since it could not go to the spare memory: %s",
             cause.message);
    for (; job->spare_batches; job->spare_batches--)
        first[job->spare_batches - 1].spare = NULL;
    job->fenced_devices = job->devices;
    job->report.spare_bytes = 0;
    return S3CKPT_OK;
}

/*
 * Makes the stream wait for the snapshot. The host first waits until the copies are submitted, since a stream
 * can only wait for work that has been queued.
 */
static s3ckpt_status order_after(s3ckpt_job *job, bool (*submitted)(const s3ckpt_job *), uint64_t devices,
                                 void *stream, struct cancel *cancel, s3ckpt_error *error)
{
    s3ckpt_status status = await_submission(job, job, submitted, cancel, error);
    pthread_mutex_lock(&job->lock);
    bool captured = job->capture.done;
    pthread_mutex_unlock(&job->lock);
    s3ckpt_error cause;
    if (captured || for_devices(job, devices, stream, device_lead, &cause) == S3CKPT_OK)
        return status;

    log_print(&job->engine->log, S3CKPT_LOG_WARNING,
              "the stream cannot wait for the snapshot, so the host does: %s", cause.message);
    hurry(job, SIZE_MAX);
    pthread_mutex_lock(&job->lock);
    s3ckpt_status waited = job_await(job, is_captured, cancel, error);
    pthread_mutex_unlock(&job->lock);
    return status ? status : waited;
}

void capture_start(s3ckpt_job *job)
{
    /* This capture queues behind those of earlier saves, so their copies must no longer be paced. */
    for (s3ckpt_job *earlier = job->saver->jobs; earlier != job; earlier = earlier->next)
        hurry(earlier, SIZE_MAX);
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
    hurry(job, job->batch_count - job->spare_batches);
    return order_after(job, job_may_fence, job->fenced_devices, stream, cancel, error);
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
    if (job->devices)
        pool_warn_if_pageable(engine->pool, &job->commit.warnings);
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
