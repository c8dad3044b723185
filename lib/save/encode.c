#include "save/encode.h"

#include <string.h>

#include "codec/crc32c.h"
#include "codec/crc64.h"
#include "codec/delta.h"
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

/*
 * A restore fetches every difference, so together they may take only two fifths of what they are applied to.
 * It also takes time for every change. So where a chunk has several, a shorter chain allows them less.
 */
static size_t room_for_difference(const struct chunk *old, size_t longest_chain)
{
    struct wire differences = old->differences;
    size_t fortieths = wire_more(&differences) ? MIN(longest_chain, 16) : 16;
    size_t room = (size_t)old->stored_size * fortieths / 40;
    for (struct layer layer; index_next_difference(&differences, &layer);)
        room -= MIN(room, layer.stored_size);
    return room;
}

/* The shadow's digest shows which stored chunk it is a copy of, whatever became of the save that made it. */
static void encode_difference(const s3ckpt_job *job, struct slice *slice, struct scratch *scratch)
{
    struct chunk *chunk = &slice->chunk;
    const struct shadow *shadow = slice->shadow;
    const struct chunk *old =
        shadow->bytes ? reuse_find(&job->reuse, &shadow->digest, chunk->raw_size) : NULL;
    size_t size = old ? delta_encode(scratch->coder, slice->source->item.form.dtype, shadow->bytes,
                                     slice->bytes, chunk->raw_size, scratch->stored, &chunk->crc32c)
                      : 0;
    if (size && size <= room_for_difference(old, job->commit.longest_chain)) {
        slice->reused = old;
        chunk->stored_size = (uint32_t)size;
    }
}

/* Makes the slice refer to an earlier chunk if it can. Returns false if it could not be digested. */
static bool encode_incrementally(const s3ckpt_job *job, struct slice *slice, struct scratch *scratch,
                                 char *to)
{
    struct chunk *chunk = &slice->chunk;
    if (!chunk_digest(slice->bytes, chunk->raw_size, &chunk->digest))
        return false;
    const struct chunk *same = reuse_find(&job->reuse, &chunk->digest, chunk->raw_size);
    if (same && (chunk->crc32c = crc32c(0, slice->bytes, chunk->raw_size)) == same->crc32c)
        slice->reused = same;
    if (!slice->shadow)
        return true;
    bool sparse = shadow_sample(slice->shadow, slice->bytes, slice->source->item.view.item_size);
    if (sparse && scratch && !slice->reused)
        encode_difference(job, slice, scratch);
    shadow_set(&job->saver->shadows, slice->shadow, sparse ? slice->bytes : NULL, &chunk->digest);
    if (scratch && chunk->stored_size) {
        slice->bytes = memcpy(to, scratch->stored, chunk->stored_size);
        slice->stored_crc32c = crc32c(0, to, chunk->stored_size);
    }
    return true;
}

static bool encode_slice(const struct batch *batch, struct slice *slice, struct scratch *scratch,
                         unsigned codecs)
{
    struct chunk *chunk = &slice->chunk;
    char *to = batch->block + slice->block_offset;
    /* Later saves build on this one, so its digest, shadow and stored bytes must come from one reading. */
    if (batch->job->commit.incremental && slice->bytes != to)
        slice->bytes = memcpy(to, slice->bytes, chunk->raw_size);
    if (slice->probe || slice->source->role.digesting == DIGESTS_CHUNKS)
        slice->crc64 = crc64(0, slice->bytes, chunk->raw_size);
    if (slice->probe)
        return true;
    if (batch->job->commit.incremental && !encode_incrementally(batch->job, slice, scratch, to))
        return false;
    if (slice->reused)
        return true;
    struct encoded_chunk encoded =
        codec_encode(scratch ? scratch->coder : NULL, codecs, slice->source->item.form.dtype, slice->bytes,
                     chunk->raw_size, to);
    chunk->codec = encoded.codec;
    chunk->crc32c = encoded.raw_crc32c;
    chunk->stored_size = encoded.stored_size;
    slice->stored_crc32c = encoded.stored_crc32c;
    if (encoded.codec != CODEC_RAW)
        slice->bytes = to;
    return true;
}

static void encode(struct task *task)
{
    struct batch *batch = CONTAINER_OF(task, struct batch, task);
    s3ckpt_job *job = batch->job;
    bool going = job_going(job);
    pthread_mutex_lock(&job->lock);
    unsigned codecs = allowed_codecs(job), features = 0;
    pthread_mutex_unlock(&job->lock);
    struct scratch *scratch =
        going && (codecs || job->commit.incremental) ? scratch_take(&job->engine->scratches) : NULL;
    for (size_t i = 0; going && i < batch->plan->slice_count; i++) {
        struct slice *slice = &batch->slices[i];
        watchdog_enter(&job->engine->watchdog, WATCHED_MEMORY);
        going = encode_slice(batch, slice, scratch, codecs);
        watchdog_leave(&job->engine->watchdog, WATCHED_MEMORY);
        if (!going)
            job_fail(job, &(s3ckpt_error){.status = S3CKPT_NO_MEMORY,
                                          .rank = -1,
                                          .message = "OpenSSL could not digest a chunk"});
        if ((slice->reused ? slice->reused : &slice->chunk)->codec == CODEC_EXPONENTS)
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
