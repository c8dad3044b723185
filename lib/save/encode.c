#include <string.h>

#include "codec/crc32c.h"
#include "pipeline/pool.h"
#include "save/job.h"

/*
 * Compressing pays while bytes are made faster than they leave: when every connection has a part, or the
 * parts fill the pool. When the processors are the bottleneck the parts run out, and this turns it
 * off. Until a part has ended nothing is known of the network, and it is taken for the slower.
 */
static bool should_compress(s3ckpt_job *job)
{
    const s3ckpt_options *options = &job->root->options;
    if (options->compression != S3CKPT_COMPRESS_AUTO)
        return options->compression == S3CKPT_COMPRESS_ON;
    pthread_mutex_lock(&job->lock);
    const struct stream *stream = &job->stream;
    size_t room = job->pool_blocks * pool_block_size(job->root->pool) / stream->part_size;
    bool backed_up =
        !stream->parts_ended || stream->parts_pending >= MIN((size_t)options->connections, MAX(room / 2, 1));
    pthread_mutex_unlock(&job->lock);
    return backed_up;
}

static void encode_slice(const struct batch *batch, struct slice *slice, struct scratch *scratch)
{
    struct chunk *chunk = &slice->chunk;
    chunk->crc32c = slice->stored_crc32c = crc32c(0, slice->bytes, chunk->raw_size);
    chunk->stored_size = slice->sample ? 0 : chunk->raw_size;
    if (slice->sample || !scratch)
        return;
    const void *stored;
    size_t size;
    chunk->codec = codec_encode(scratch->coder, slice->holding->item.form.dtype, slice->bytes,
                                chunk->raw_size, &stored, &size);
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
    if (going) {
        struct scratch *scratch = should_compress(job) ? scratch_take(&job->root->scratches) : NULL;
        for (size_t i = 0; i < batch->plan->slice_count; i++)
            encode_slice(batch, &batch->slices[i], scratch);
        scratch_give(&job->root->scratches, scratch);
    }
    pthread_mutex_lock(&job->lock);
    if (going) {
        batch->stage = BATCH_ENCODED;
        stream_advance(job);
    }
    job_task_ended(job);
    pthread_mutex_unlock(&job->lock);
}

void encode_submit(struct batch *batch)
{
    batch->stage = BATCH_ENCODING;
    job_submit(batch->job, batch->job->root->compute, &batch->task, encode);
}
