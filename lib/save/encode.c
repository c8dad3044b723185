#include <string.h>

#include "base/clock.h"
#include "codec/crc32c.h"
#include "codec/crc64.h"
#include "pipeline/machine.h"
#include "pipeline/pool.h"
#include "save/job.h"

/* Parts made ready beyond one for each connection. */
enum { PARTS_AHEAD = 2 };

/* It includes the parts that batches will make once a slower one ahead of them is done. */
static size_t parts_pending(const s3ckpt_job *job)
{
    size_t held_up = job->encoding.next - (size_t)job->encoding.submitted - job->stream.next_batch;
    return job->stream.parts_pending + held_up * pool_block_size(job->root->pool) / job->stream.part_size;
}

static struct queue queue_of(const s3ckpt_job *job)
{
    size_t room = job->window * pool_block_size(job->root->pool) / job->stream.part_size;
    return (struct queue){parts_pending(job), job->stream.parts_ended,
                          MIN(job->encoding.connections, MAX(room / 2, 1))};
}

static bool should_compress(s3ckpt_job *job)
{
    const s3ckpt_options *options = &job->root->options;
    if (options->compression != S3CKPT_COMPRESS_AUTO)
        return options->compression == S3CKPT_COMPRESS_ON;
    struct encoding *encoding = &job->encoding;
    pthread_mutex_lock(&job->lock);
    struct queue queue = queue_of(job);
    if (governor_due(&encoding->governor, queue, clock_now())) {
        struct reading reading = {.now = clock_now(),
                                  .machine_idle = machine_idle_seconds(),
                                  .process_busy = clock_process_seconds(),
                                  .compressing = encoding->seconds,
                                  .compressed_bytes = encoding->bytes,
                                  .sent_bytes = job->stream.raw_bytes_ended,
                                  .moved_bytes = job->traffic.body_bytes};
        governor_update(&encoding->governor, queue, &reading, job->root->cpus, options->threads);
    }
    bool pays = !encoding->governor.raw;
    pthread_mutex_unlock(&job->lock);
    return pays;
}

static void encode_slice(const struct batch *batch, struct slice *slice, struct scratch *scratch)
{
    struct chunk *chunk = &slice->chunk;
    if (slice->probe || slice->holding->role.digesting == DIGESTS_CHUNKS)
        slice->crc64 = crc64(0, slice->bytes, chunk->raw_size);
    if (slice->probe)
        return;
    chunk->crc32c = slice->stored_crc32c = crc32c_uncached(slice->bytes, chunk->raw_size);
    chunk->stored_size = chunk->raw_size;
    if (batch->job->root->options.compression == S3CKPT_COMPRESS_OFF)
        return;
    /* Zeros are cheaper to find than to send, however fast the network. */
    if (!scratch && !codec_is_zeros(slice->bytes, chunk->raw_size))
        return;
    const void *stored = slice->bytes;
    size_t size = 0;
    chunk->codec = scratch ? codec_encode(scratch->coder, slice->holding->item.form.dtype, slice->bytes,
                                          chunk->raw_size, &stored, &size)
                           : CODEC_ZEROS;
    if (chunk->codec == CODEC_RAW)
        return;
    chunk->stored_size = (uint32_t)size;
    slice->stored_crc32c = crc32c(0, stored, size);
    if (size)
        slice->bytes = memcpy(batch->block + slice->block_offset, stored, size);
}

static void encode(struct task *task)
{
    struct batch *batch = CONTAINER_OF(task, struct batch, task);
    s3ckpt_job *job = batch->job;
    bool going = job_going(job);
    double seconds = 0;
    uint64_t compressed = 0;
    if (going) {
        struct scratch *scratch = should_compress(job) ? scratch_take(&job->root->scratches) : NULL;
        double began = scratch ? clock_thread_seconds() : 0;
        for (size_t i = 0; i < batch->plan->slice_count; i++) {
            watchdog_enter(&job->root->watchdog, WATCHED_MEMORY);
            encode_slice(batch, &batch->slices[i], scratch);
            watchdog_leave(&job->root->watchdog, WATCHED_MEMORY);
            compressed += scratch ? batch->slices[i].chunk.raw_size : 0;
        }
        seconds = scratch ? clock_thread_seconds() - began : 0;
        scratch_give(&job->root->scratches, scratch);
    }
    pthread_mutex_lock(&job->lock);
    job->encoding.seconds += seconds;
    job->encoding.bytes += compressed;
    job->encoding.submitted--;
    if (going) {
        batch->stage = BATCH_ENCODED;
        stream_advance(job);
        encode_more(job);
    }
    job_task_ended(job);
    pthread_mutex_unlock(&job->lock);
}

void encode_more(s3ckpt_job *job)
{
    struct encoding *encoding = &job->encoding;
    const s3ckpt_options *options = &job->root->options;
    while (!job->error.status && encoding->next < job->batch_count &&
           job->batches[encoding->next].stage == BATCH_COPIED && encoding->submitted < 2 * options->threads &&
           parts_pending(job) < encoding->connections + PARTS_AHEAD &&
           !governor_holds_back(&encoding->governor, queue_of(job))) {
        encoding->submitted++;
        job_submit(job, job->root->compute, &job->batches[encoding->next++].task, encode);
    }
}

void encode_aim(s3ckpt_job *job)
{
    struct encoding *encoding = &job->encoding;
    size_t connections = root_connections(job->root);
    if (!job->batch_count || connections == encoding->connections)
        return;
    encoding->connections = connections;
    size_t wanted = job->blocking ? stream_window(job->root, job->stream.part_size, connections) : SIZE_MAX;
    job->window = MIN(MAX(job->window, wanted), job->pool_blocks);
    pthread_cond_broadcast(&job->changed);
    if (job->root->options.compression == S3CKPT_COMPRESS_AUTO)
        encoding->governor = governor_begin(job->plan.bytes / job->stream.part_size, connections);
    encode_more(job);
}

void encode_submit(struct batch *batch)
{
    batch->stage = BATCH_COPIED;
    encode_more(batch->job);
}
