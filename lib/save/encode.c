#include "save/encode.h"

#include "codec/crc64.h"
#include "format/feature.h"

/*
 * The fast codecs cost about what they save in copying, so they always pay. The slow ones pay only while the
 * network is the limit, so a save does without them whenever it has too few parts to keep its connections
 * busy. Hold the job's lock.
 */
static unsigned allowed_codecs(const s3ckpt_job *job)
{
    const struct stream *stream = &job->stream;
    size_t parts_in_window = job->window * pool_block_size(job->engine->pool) / stream->part_size;
    size_t enough = MIN(job->connections, MAX(parts_in_window / 2, 1));
    bool caught_up = stream->parts_ended && stream->parts_running + stream->waiting.count < enough;
    unsigned codecs = FAST_CODECS | (caught_up ? 0 : SLOW_CODECS);
    switch (job->engine->options->compression) {
    case S3CKPT_COMPRESS_OFF:
        return 0;
    case S3CKPT_COMPRESS_ON:
        return FAST_CODECS | SLOW_CODECS;
    case S3CKPT_COMPRESS_COMPATIBLE:
        return codecs & ~CODEC_BIT(CODEC_EXPONENTS);
    default:
        return codecs;
    }
}

static void encode_slice(const struct batch *batch, struct slice *slice, struct coder *coder, unsigned codecs)
{
    struct chunk *chunk = &slice->chunk;
    if (slice->probe || slice->source->role.digesting == DIGESTS_CHUNKS)
        slice->crc64 = crc64(0, slice->bytes, chunk->raw_size);
    if (slice->probe)
        return;
    char *to = batch->block + slice->block_offset;
    struct encoded_chunk encoded =
        codec_encode(coder, codecs, slice->source->item.form.dtype, slice->bytes, chunk->raw_size, to);
    chunk->codec = encoded.codec;
    chunk->crc32c = encoded.raw_crc32c;
    chunk->stored_size = encoded.stored_size;
    slice->stored_crc32c = encoded.stored_crc32c;
    if (encoded.codec != CODEC_RAW)
        slice->bytes = to;
}

static void encode(struct task *task)
{
    struct batch *batch = CONTAINER_OF(task, struct batch, task);
    s3ckpt_job *job = batch->job;
    bool going = job_going(job);
    pthread_mutex_lock(&job->lock);
    unsigned codecs = allowed_codecs(job), features = 0;
    pthread_mutex_unlock(&job->lock);
    struct scratch *scratch = going && codecs ? scratch_take(&job->engine->scratches) : NULL;
    for (size_t i = 0; going && i < batch->plan->slice_count; i++) {
        watchdog_enter(&job->engine->watchdog, WATCHED_MEMORY);
        encode_slice(batch, &batch->slices[i], scratch ? scratch->coder : NULL, codecs);
        watchdog_leave(&job->engine->watchdog, WATCHED_MEMORY);
        if (batch->slices[i].chunk.codec == CODEC_EXPONENTS)
            features = FEATURE_BIT(FEATURE_EXPONENT_CODEC);
    }
    scratch_give(&job->engine->scratches, scratch);
    pthread_mutex_lock(&job->lock);
    job->plan.features |= features;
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
