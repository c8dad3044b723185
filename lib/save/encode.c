#include "save/encode.h"

#include <string.h>

#include "codec/crc32c.h"
#include "codec/crc64.h"
#include "engine/machine.h"
#include "save/schedule.h"

static bool should_compress(s3ckpt_job *job)
{
    const s3ckpt_options *options = job->engine->options;
    if (options->compression != S3CKPT_COMPRESS_AUTO)
        return options->compression == S3CKPT_COMPRESS_ON;
    struct encoding *encoding = &job->encoding;
    pthread_mutex_lock(&job->lock);
    struct upload_queue queue = job_upload_queue(job);
    if (governor_due(&encoding->governor, queue, clock_now())) {
        struct reading reading = {.now = clock_now(),
                                  .machine_idle = machine_idle_seconds(),
                                  .process_busy = clock_process_seconds(),
                                  .compressing = encoding->seconds,
                                  .compressed_bytes = encoding->bytes,
                                  .sent_bytes = job->stream.raw_bytes_ended,
                                  .moved_bytes = job->traffic.body_bytes};
        governor_update(&encoding->governor, queue, &reading, job->engine->cpus, options->threads);
    }
    bool pays = !encoding->governor.raw;
    pthread_mutex_unlock(&job->lock);
    return pays;
}

static void encode_slice(const struct batch *batch, struct slice *slice, struct scratch *scratch)
{
    struct chunk *chunk = &slice->chunk;
    if (slice->probe || slice->source->role.digesting == DIGESTS_CHUNKS)
        slice->crc64 = crc64(0, slice->bytes, chunk->raw_size);
    if (slice->probe)
        return;
    chunk->crc32c = slice->stored_crc32c = crc32c_uncached(slice->bytes, chunk->raw_size);
    chunk->stored_size = chunk->raw_size;
    if (batch->job->engine->options->compression == S3CKPT_COMPRESS_OFF)
        return;
    /* Zeros are cheaper to find than to send, however fast the network. */
    if (!scratch && !codec_is_zeros(slice->bytes, chunk->raw_size))
        return;
    const void *stored = slice->bytes;
    size_t size = 0;
    chunk->codec = scratch ? codec_encode(scratch->coder, slice->source->item.form.dtype, slice->bytes,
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
        struct scratch *scratch = should_compress(job) ? scratch_take(&job->engine->scratches) : NULL;
        double began = scratch ? clock_thread_seconds() : 0;
        for (size_t i = 0; i < batch->plan->slice_count; i++) {
            watchdog_enter(&job->engine->watchdog, WATCHED_MEMORY);
            encode_slice(batch, &batch->slices[i], scratch);
            watchdog_leave(&job->engine->watchdog, WATCHED_MEMORY);
            compressed += scratch ? batch->slices[i].chunk.raw_size : 0;
        }
        seconds = scratch ? clock_thread_seconds() - began : 0;
        scratch_give(&job->engine->scratches, scratch);
    }
    pthread_mutex_lock(&job->lock);
    job->encoding.seconds += seconds;
    job->encoding.bytes += compressed;
    job->encoding.running--;
    if (going)
        batch->state = BATCH_ENCODED;
    job_end_task(job);
}

void encode_next(s3ckpt_job *job)
{
    job->encoding.running++;
    job_submit(job, job->engine->compute, &job->batches[job->encoding.next++].task, encode);
}
