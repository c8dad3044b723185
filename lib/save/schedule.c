#include "save/schedule.h"

#include "save/encode.h"
#include "save/stream.h"

/* A GPU queues copies in one direction across streams, so more at once would stall the trainer's own. */
#define PACED_BYTES (24 * MIB)

size_t window_for(const struct pool *pool, uint64_t part_size, size_t connections)
{
    return part_size * (connections + 4) * 3 / 2 / pool_block_size(pool);
}

bool job_may_return(const s3ckpt_job *job)
{
    return job->capture.submitted >= job->early_batches && !job->capture.host_copies;
}

bool job_may_fence(const s3ckpt_job *job)
{
    const struct capture *capture = &job->capture;
    return capture->submitted >= job->batch_count - job->spare_batches && !capture->host_copies &&
           !capture->callback_copies;
}

bool job_is_submitted(const s3ckpt_job *job)
{
    return job->capture.submitted == job->batch_count;
}

bool job_is_paced(const s3ckpt_job *job, size_t batch)
{
    enum phase phase = job->batches[batch].plan->phase;
    return batch >= job->capture.hurried && (phase == PHASE_DEVICE || phase == PHASE_SPARE);
}

bool job_may_capture(const s3ckpt_job *job)
{
    const struct capture *capture = &job->capture;
    size_t unencoded = capture->submitted - job->encoding.next;
    /* A block that is taken late is likely to be one that has just come back, rather than fresh memory. */
    if (job->blocking)
        return capture->submitted - job->stream.blocks_released < job->window &&
               unencoded < 2 * (size_t)job->engine->options->threads;
    return !job_is_paced(job, capture->submitted) ||
           capture->device_copies * pool_block_size(job->engine->pool) < PACED_BYTES;
}

static bool may_encode(const s3ckpt_job *job)
{
    const struct encoding *encoding = &job->encoding;
    if (encoding->next == job->batch_count || job->batches[encoding->next].state != BATCH_CAPTURED)
        return false;
    /* Only once it is admitted does an incremental save know what it may leave out. */
    if (job->commit.incremental && job->state != JOB_UPLOADING)
        return false;
    /* While the trainer waits for host copies, they get the processors, unless they need blocks back. */
    if (!job->blocking && !job_may_return(job) && !job->capture.pool_exhausted)
        return false;
    return encoding->running < 2 * job->engine->options->threads;
}

/*
 * Parts go up while the save is being admitted, since they show nowhere until their upload is completed. A
 * save that may be skipped waits, so as to send nothing in vain.
 */
static bool may_upload(const s3ckpt_job *job)
{
    if (!job->stream.waiting.count || job->stream.parts_running >= job->connections)
        return false;
    return job->state == JOB_UPLOADING ||
           (job->state == JOB_ADMITTING && !job->skip && !stream_next_is_object(job));
}

/*
 * The number of connections follows the store's replies. A blocking save keeps to a window of blocks that
 * just supplies them, since reusing those is faster than touching fresh ones.
 */
static void follow_store(s3ckpt_job *job)
{
    const struct stream *stream = &job->stream;
    size_t connections = engine_connections(job->engine, job->commit.series->store, true);
    if (connections == job->connections)
        return;
    job->connections = connections;
    size_t wanted = job->blocking ? window_for(job->engine->pool, stream->part_size, connections) : SIZE_MAX;
    job->window = MIN(MAX(job->window, wanted), job->pool_blocks);
}

void job_schedule(s3ckpt_job *job)
{
    if (job->batch_count && !job->error.status && job->state <= JOB_UPLOADING) {
        follow_store(job);
        stream_cut_parts(job);
        while (may_upload(job))
            stream_send_next(job);
        while (may_encode(job))
            encode_next(job);
    }
    if (job_is_submitted(job) && job_may_fence(job) && !job->capture.device_copies &&
        !job->report.copy_seconds) {
        job->report.copy_seconds = clock_now() - job->started;
        /* A blocking save sends host memory from where it lies, and a failed GPU may still be copying. */
        job->capture.done = !job->blocking && !atomic_load(&job->device_failed);
    }
    reporter_update(job);
    limits_observe(job);
    pthread_cond_broadcast(&job->changed);
}

enum job_state job_next_state(const s3ckpt_job *job, s3ckpt_status status)
{
    if (status)
        return JOB_FAILING;
    if (job->state >= JOB_PRUNING || (job->state == JOB_STORING_INDEX && job->upload_only))
        return JOB_ENDED;
    return job->state + 1;
}
