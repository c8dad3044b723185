#include "save/capture.h"

#include "base/clock.h"
#include "codec/crc64.h"
#include "pipeline/pool.h"

/* Copies in one direction queue across streams, so more at once would stall the trainer's own small ones. */
#define PACED_BYTES (24 * MIB)

static s3ckpt_status for_devices(const s3ckpt_job *job, uint64_t devices, void *stream,
                                 s3ckpt_status (*order)(struct devices *, int, void *, s3ckpt_error *),
                                 s3ckpt_error *error)
{
    for (int device = 0; device < DEVICE_LIMIT; device++)
        if (devices >> device & 1)
            TRY(order(job->root->devices, device, stream, error));
    return S3CKPT_OK;
}

/* ---- With the lock held ---- */

static bool early_part_safe(const s3ckpt_job *job)
{
    return job->submitted >= job->early_batches && !job->host_copies;
}

static bool all_submitted(const s3ckpt_job *job)
{
    return job->submitted == job->batch_count && !job->host_copies && !job->callback_copies;
}

static void stop_holding_back(s3ckpt_job *job)
{
    if (!job->holding_back)
        return;
    job->holding_back = false;
    for (size_t i = 0; i < job->batch_count; i++)
        if (job->batches[i].stage == BATCH_HELD_BACK)
            encode_submit(&job->batches[i]);
}

static void note_progress(s3ckpt_job *job)
{
    if (early_part_safe(job))
        stop_holding_back(job);
    if (all_submitted(job) && !job->device_copies && !job->report.copy_seconds) {
        job->report.copy_seconds = clock_now() - job->started;
        /* A blocking save sends host memory from where it lies, and a failed GPU may not be done with it. */
        job->captured = !job->blocking && !atomic_load(&job->device_failed);
    }
    if (job->devices || early_part_safe(job))
        pthread_cond_broadcast(&job->changed);
}

static size_t *copies_under_way(s3ckpt_job *job, enum phase phase)
{
    return phase == PHASE_HOST        ? &job->host_copies
           : phase == PHASE_CALLBACKS ? &job->callback_copies
                                      : &job->device_copies;
}

/* ---- The stages ---- */

/* Ends a task that its job did not wait for, and unlocks. */
static void leave_detached(s3ckpt_job *job)
{
    job->captured = --job->tasks == 0;
    pthread_mutex_unlock(&job->lock);
    job_release(job);
}

static void copy_ended(struct batch *batch, bool copied)
{
    s3ckpt_job *job = batch->job;
    pthread_mutex_lock(&job->lock);
    if (job->detached) {
        pool_give(job->root->pool, batch->block);
        leave_detached(job);
        return;
    }
    batch->with_copiers = false;
    --*copies_under_way(job, batch->plan->phase);
    if (copied && job->holding_back)
        batch->stage = BATCH_HELD_BACK;
    else if (copied)
        encode_submit(batch);
    note_progress(job);
    job_task_ended(job);
    pthread_mutex_unlock(&job->lock);
}

/* Whether one copy can take both. Neighbouring tensors do not count: a copy must stay within one allocation.
 */
static bool follows(const struct slice *before, const struct slice *next)
{
    return next->holding == before->holding && !next->probe && !before->probe;
}

static s3ckpt_status run_moves(s3ckpt_job *job, const struct holding *holding, const struct moves *moves,
                               bool uncached, s3ckpt_error *error)
{
    s3ckpt_status status = view_move(&holding->item.view, VIEW_TO_CHUNK, moves, job->root->devices,
                                     holding->device, uncached, &job->root->watchdog, &job->stop, error);
    if (status)
        error_prepend(error, "\"%s\": ", holding->item.name);
    return status;
}

/* The runs of a dense box come in one strided copy. */
static s3ckpt_status copy_probe(s3ckpt_job *job, const struct slice *slice, s3ckpt_error *error)
{
    const struct view *view = &slice->holding->item.view;
    const struct probe *probe = &slice->holding->role.probe;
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
        return run_moves(job, slice->holding, &moves, false, error);
    }
    for (int64_t i = 0; i < probe->count; i++) {
        view_moves(view, VIEW_TO_CHUNK, &view->box, i * probe->spacing, (size_t)size, slice->bytes + i * size,
                   &moves);
        TRY(run_moves(job, slice->holding, &moves, false, error));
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
        const struct view *view = &slice->holding->item.view;
        const struct box *piece = &slice->holding->role.piece;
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
        TRY(run_moves(job, slice->holding, &moves, !job->blocking, error));
    }
    return S3CKPT_OK;
}

static void count_memory_reader(s3ckpt_job *job, enum phase phase, int change)
{
    pthread_mutex_lock(&job->lock);
    if (phase != PHASE_CALLBACKS)
        job->memory_readers += (size_t)change;
    pthread_mutex_unlock(&job->lock);
}

/* For bytes that are strided or come from a callback. */
static s3ckpt_status scan_by_copying(struct scan *scan, s3ckpt_error *error)
{
    const struct view *view = &scan->holding->item.view;
    struct scratch *scratch = scratch_take(&scan->job->root->scratches);
    s3ckpt_status status = scratch ? S3CKPT_OK : fail_memory(error);
    for (size_t done = 0; !status && done < scan->size; done += CHUNK_MAX) {
        size_t size = MIN(scan->size - done, CHUNK_MAX);
        struct moves moves;
        view_moves(view, VIEW_TO_CHUNK, &view->box, scan->start + (int64_t)(done / view->item_size), size,
                   scratch->raw, &moves);
        status = run_moves(scan->job, scan->holding, &moves, false, error);
        if (!status)
            scan->crc64 = crc64(scan->crc64, scratch->raw, size);
    }
    scratch_give(&scan->job->root->scratches, scratch);
    return status;
}

static void run_scan(struct task *task)
{
    struct scan *scan = CONTAINER_OF(task, struct scan, task);
    s3ckpt_job *job = scan->job;
    const struct view *view = &scan->holding->item.view;
    count_memory_reader(job, scan->holding->phase, 1);
    if (job_going(job)) {
        s3ckpt_error error;
        const void *run = view_run(view, &view->box, scan->start, scan->size);
        if (run) {
            watchdog_enter(&job->root->watchdog, WATCHED_MEMORY);
            scan->crc64 = crc64(0, run, scan->size);
            watchdog_leave(&job->root->watchdog, WATCHED_MEMORY);
        } else if (scan_by_copying(scan, &error) != S3CKPT_OK) {
            job_fail(job, &error);
        }
    }
    count_memory_reader(job, scan->holding->phase, -1);
    pthread_mutex_lock(&job->lock);
    if (job->detached) {
        leave_detached(job);
        return;
    }
    job->scans_with_copiers--;
    --*copies_under_way(job, scan->holding->phase);
    note_progress(job);
    job_task_ended(job);
    pthread_mutex_unlock(&job->lock);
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

/* In this order, since the flag cuts other waits short, and their timeouts are not the cause. */
static void fail_device(s3ckpt_job *job, const s3ckpt_error *error)
{
    job_fail(job, error);
    atomic_store(&job->device_failed, true);
}

static void land(struct task *task)
{
    struct batch *batch = CONTAINER_OF(task, struct batch, task);
    s3ckpt_job *job = batch->job;
    s3ckpt_error error;
    double seconds = atomic_load(&job->device_failed) ? 0 : job->root->options.timeout_seconds;
    bool copied = device_wait(job->root->devices, batch->mark, seconds, &error) == S3CKPT_OK;
    if (!copied)
        fail_device(job, &error);
    copy_ended(batch, copied);
}

/* The pool has room for a distant store's connections. What a nearby one does not need stays untouched. */
static s3ckpt_status keep_within_window(s3ckpt_job *job, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    pthread_mutex_lock(&job->lock);
    while (!status && job->submitted - job->stream.blocks_released >= job->window)
        status = cancel_wait(&job->stop, &job->changed, &job->lock, error);
    pthread_mutex_unlock(&job->lock);
    return status;
}

static s3ckpt_status take_block(s3ckpt_job *job, struct batch *batch, s3ckpt_error *error)
{
    if (job->blocking)
        TRY(keep_within_window(job, error));
    batch->block = pool_try(job->root->pool);
    if (batch->block)
        return S3CKPT_OK;
    pthread_mutex_lock(&job->lock);
    stop_holding_back(job);
    pthread_mutex_unlock(&job->lock);
    return pool_take(job->root->pool, &batch->block, &job->stop, error);
}

static s3ckpt_status pace(s3ckpt_job *job, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    pthread_mutex_lock(&job->lock);
    while (!status && !job->hurry && job->device_copies * pool_block_size(job->root->pool) >= PACED_BYTES)
        status = cancel_wait(&job->stop, &job->changed, &job->lock, error);
    pthread_mutex_unlock(&job->lock);
    return status;
}

static s3ckpt_status submit_copies(struct batch *batch, s3ckpt_error *error)
{
    const s3ckpt_root *root = batch->job->root;
    int device = batch->plan->device;
    /* A copy to pageable memory blocks in the driver, with no deadline, until the trainer's stream lets it
     * run. */
    if (!pool_is_pinned(root->pool))
        TRY(device_finish(root->devices, device, root->options.timeout_seconds, error));
    TRY(copy_slices(batch, error));
    return device_mark(root->devices, device, &batch->mark, error);
}

static s3ckpt_status capture_batch(s3ckpt_job *job, struct batch *batch, s3ckpt_error *error)
{
    bool on_device = batch->plan->device != DEVICE_HOST;
    TRY(cancel_check(&job->stop, error));
    TRY(take_block(job, batch, error));
    if (batch->plan->phase == PHASE_DEVICE)
        TRY(pace(job, error));
    if (on_device) {
        s3ckpt_status status = submit_copies(batch, error);
        if (status) {
            fail_device(job, error);
            return status;
        }
    }
    pthread_mutex_lock(&job->lock);
    ++*copies_under_way(job, batch->plan->phase);
    job->submitted++;
    batch->with_copiers = !on_device;
    job_submit(job, on_device ? job->saver->landing : job->saver->copiers, &batch->task,
               on_device ? land : copy_on_host);
    note_progress(job);
    pthread_mutex_unlock(&job->lock);
    return S3CKPT_OK;
}

/* Submits the scans from *next on that come before this batch. */
static void submit_scans(s3ckpt_job *job, size_t *next, size_t batch)
{
    for (; *next < job->scan_count && job->plan.scans.items[*next].before_batch <= batch; ++*next) {
        struct scan *scan = &job->plan.scans.items[*next];
        scan->job = job;
        pthread_mutex_lock(&job->lock);
        job->scans_with_copiers++;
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
    job->submitted = job->batch_count;
    note_progress(job);
    job_task_ended(job);
    pthread_mutex_unlock(&job->lock);
}

/* ---- The calling thread ---- */

s3ckpt_status capture_follow(s3ckpt_job *job, void *stream, s3ckpt_error *error)
{
    return for_devices(job, job->devices, stream, device_follow, error);
}

/* Waits until the copies are submitted, since a stream can only wait for what is. */
static s3ckpt_status order_after(s3ckpt_job *job, bool (*submitted)(const s3ckpt_job *), uint64_t devices,
                                 void *stream, struct cancel *cancel, s3ckpt_error *error)
{
    pthread_mutex_lock(&job->lock);
    s3ckpt_status status = job_await(job, submitted, cancel, error);
    bool captured = job->captured;
    pthread_mutex_unlock(&job->lock);
    s3ckpt_error cause;
    if (captured || for_devices(job, devices, stream, device_lead, &cause) == S3CKPT_OK)
        return status;

    /* The host waits in the stream's place. */
    log_print(&job->root->log, S3CKPT_LOG_WARNING,
              "the stream cannot wait for the snapshot, so the host does: %s", cause.message);
    pthread_mutex_lock(&job->lock);
    job->hurry = true;
    pthread_cond_broadcast(&job->changed);
    s3ckpt_status waited = job_await(job, job_is_captured, cancel, error);
    pthread_mutex_unlock(&job->lock);
    return status ? status : waited;
}

s3ckpt_status capture_start(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error)
{
    uint64_t early_devices = job->plan.early_devices;
    /* This capture queues behind those of earlier saves. */
    for (s3ckpt_job *earlier = job->saver->jobs; earlier != job; earlier = earlier->next) {
        pthread_mutex_lock(&earlier->lock);
        earlier->hurry = true;
        pthread_cond_broadcast(&earlier->changed);
        pthread_mutex_unlock(&earlier->lock);
    }
    pthread_mutex_lock(&job->lock);
    job->hurry = job->blocking;
    job->holding_back = !job->blocking;
    for (size_t i = 0; i < job->scan_count; i++)
        ++*copies_under_way(job, job->plan.scans.items[i].holding->phase);
    encode_aim(job);
    job_submit(job, job->saver->capture, &job->capture_task, capture_run);
    pthread_mutex_unlock(&job->lock);
    job->finish_task.run = finish_run;
    workers_submit(job->saver->finish, &job->finish_task);
    return job->blocking ? S3CKPT_OK
                         : order_after(job, early_part_safe, early_devices, stream, cancel, error);
}

s3ckpt_status capture_fence(s3ckpt_job *job, void *stream, struct cancel *cancel, s3ckpt_error *error)
{
    pthread_mutex_lock(&job->lock);
    job->hurry = true;
    pthread_cond_broadcast(&job->changed);
    pthread_mutex_unlock(&job->lock);
    return order_after(job, all_submitted, job->devices, stream, cancel, error);
}

bool capture_detach(s3ckpt_job *job)
{
    if (watchdog_check(&job->root->watchdog, NULL) == S3CKPT_OK)
        return false;
    pthread_mutex_lock(&job->lock);
    size_t with_copiers = job->scans_with_copiers;
    for (size_t i = 0; i < job->batch_count; i++)
        with_copiers += job->batches[i].with_copiers;
    bool detached = job->detached = job->tasks && job->tasks == with_copiers && !job->memory_readers;
    if (detached)
        atomic_fetch_add(&job->owners, (int)job->tasks);
    pthread_mutex_unlock(&job->lock);
    return detached;
}

void capture_end(s3ckpt_job *job)
{
    s3ckpt_root *root = job->root;
    bool settled = true;
    for (int device = 0; atomic_load(&job->device_failed) && device < DEVICE_LIMIT; device++)
        if (job->devices >> device & 1)
            settled &= device_settle(root->devices, device, MIN(root->options.timeout_seconds, 30));
    for (size_t i = 0; i < job->batch_count; i++) {
        struct batch *batch = &job->batches[i];
        if (batch->with_copiers)
            continue;
        if (batch->block && !settled && batch->plan->device != DEVICE_HOST)
            pool_forfeit(root->pool);
        else if (batch->block)
            pool_give(root->pool, batch->block);
        batch->block = NULL;
    }
    pthread_mutex_lock(&job->lock);
    job->captured = !job->tasks;
    pthread_cond_broadcast(&job->changed);
    pthread_mutex_unlock(&job->lock);
}
