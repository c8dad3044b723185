#include "save/stream.h"

#include <stdlib.h>
#include <string.h>

#include "codec/crc32c.h"
#include "format/limits.h"
#include "store/upload.h"

/* A new object begins at the first batch after this many parts, well short of the store's limit. */
enum { PARTS_PER_OBJECT = 2000 };

struct data_object {
    struct upload *upload;
    uint32_t part_count;
    uint64_t size;
};

struct stream_part {
    struct task task;
    s3ckpt_job *job;
    struct upload *upload;
    uint32_t number;
    bool last;
    ARRAY(struct iovec) spans;
    ARRAY(struct batch *) batches;
    uint64_t size, raw_size;
    uint32_t crc32c;
};

/*
 * Small parts let a small shard use every connection. But a rank may begin only its share of the store's
 * writes, so parts grow until all that fit in memory can begin within the time that eight take to send.
 */
uint64_t stream_part_size(const struct engine *engine, uint64_t bytes)
{
    static const double CONNECTION_BYTES_PER_SECOND = 85e6;
    const s3ckpt_options *options = engine->options;
    uint64_t size = bytes < (uint64_t)MAX(engine->nearby_connections, 16) * 32 * MIB ? 8 * MIB : 16 * MIB;
    double seconds_per_write = 1 / store_write_share(options->world_size, false);
    double staged = (double)MIN(bytes, options->memory_budget);
    while (size < GIB &&
           8 * (double)size / CONNECTION_BYTES_PER_SECOND < staged / (double)size * seconds_per_write)
        size *= 2;
    if (options->part_size)
        size = options->part_size;
    return MAX(MIN(size, options->memory_budget / 4), STORE_MIN_PART);
}

static void part_free(struct stream_part *part)
{
    if (part) {
        free(part->spans.items);
        free(part->batches.items);
    }
    free(part);
}

static void batch_release(struct batch *batch)
{
    s3ckpt_job *job = batch->job;
    if (--batch->users)
        return;
    pool_give(job->engine->pool, batch->block);
    batch->block = NULL;
    job->stream.blocks_released++;
}

static void send_part(struct task *task)
{
    struct stream_part *part = CONTAINER_OF(task, struct stream_part, task);
    s3ckpt_job *job = part->job;
    struct store_body body = {part->spans.items, part->spans.count, part->size, part->crc32c, true};
    s3ckpt_error error;
    double began = clock_now(), cpu_before = clock_thread_cpu();
    if (cancel_check(&job->stop, &error) || upload_send(part->upload, part->number, part->last, &body,
                                                        &(struct call){&job->stop, &job->traffic, &error}))
        job_fail(job, &error);
    else
        log_progress(&job->engine->log, &job->bytes_done, part->raw_size, job->plan.bytes);
    pthread_mutex_lock(&job->lock);
    job->limit_clock.sending_seconds += clock_now() - began;
    job->limit_clock.sending_cpu_seconds += clock_thread_cpu() - cpu_before;
    for (size_t i = 0; i < part->batches.count; i++)
        batch_release(part->batches.items[i]);
    job->stream.parts_running--;
    job->stream.parts_ended++;
    part_free(part);
    job_end_task(job);
}

bool stream_next_is_object(const s3ckpt_job *job)
{
    const struct stream_part *part = job->stream.waiting.items[0];
    return part->number == 1 && part->last;
}

void stream_send_next(s3ckpt_job *job)
{
    struct stream_part **parts = job->stream.waiting.items;
    job->stream.parts_running++;
    job_submit(job, job->engine->network, &parts[0]->task, send_part);
    memmove(parts, parts + 1, --job->stream.waiting.count * sizeof(struct stream_part *));
}

/* The functions below that return a bool return false if memory runs out. */

static bool close_part(struct stream *stream, bool last)
{
    stream->filling->last = last;
    if (!array_push(&stream->waiting, stream->filling))
        return false;
    stream->filling = NULL;
    return true;
}

static bool begin_object(s3ckpt_job *job)
{
    const struct commit *commit = &job->commit;
    struct stream *stream = &job->stream;
    if (stream->objects.count == LIMIT_OBJECTS || !array_reserve(&stream->objects, 1))
        return false;
    struct key key = key_data(commit->name, commit->save, commit->writer, (uint32_t)stream->objects.count);
    struct upload *upload = upload_new(commit->series->store, key.text, stream->part_size);
    if (upload)
        stream->objects.items[stream->objects.count++] = (struct data_object){.upload = upload};
    return upload != NULL;
}

/* A full part is held until more bytes come, since only then is it known not to be its object's last. */
static bool make_room(s3ckpt_job *job)
{
    struct stream *stream = &job->stream;
    if (stream->filling && stream->filling->size < stream->part_size)
        return true;
    if (!(stream->filling ? close_part(stream, false) : begin_object(job)))
        return false;
    struct data_object *object = &stream->objects.items[stream->objects.count - 1];
    stream->filling = malloc(sizeof *stream->filling);
    if (stream->filling)
        *stream->filling =
            (struct stream_part){.job = job, .upload = object->upload, .number = ++object->part_count};
    return stream->filling != NULL;
}

static bool add_span(struct stream_part *part, struct batch *batch, const char *bytes, size_t size,
                     uint32_t crc)
{
    if (!part->batches.count || part->batches.items[part->batches.count - 1] != batch) {
        if (!array_push(&part->batches, batch))
            return false;
        batch->users++;
    }
    struct iovec *last = part->spans.count ? &part->spans.items[part->spans.count - 1] : NULL;
    if (last && (const char *)last->iov_base + last->iov_len == bytes)
        last->iov_len += size;
    else if (!array_push(&part->spans, (struct iovec){(void *)bytes, size}))
        return false;
    part->crc32c = crc32c_join(part->crc32c, crc, size);
    part->size += size;
    return true;
}

static bool add_slice(s3ckpt_job *job, struct batch *batch, struct slice *slice)
{
    struct stream *stream = &job->stream;
    size_t total = slice->chunk.stored_size;
    uint32_t front_crc = 0;
    for (size_t done = 0; done < total;) {
        if (!make_room(job))
            return false;
        struct stream_part *part = stream->filling;
        size_t size = MIN(total - done, stream->part_size - part->size);
        struct data_object *object = &stream->objects.items[stream->objects.count - 1];
        /* A chunk spans at most two parts. Its end's checksum follows from those of the whole and front. */
        uint32_t crc = done ? slice->stored_crc32c ^ crc32c_join(front_crc, 0, size) : slice->stored_crc32c;
        if (!done) {
            slice->chunk.object = (uint32_t)stream->objects.count - 1;
            slice->chunk.offset = object->size;
            part->raw_size += slice->chunk.raw_size;
            if (size < total)
                crc = front_crc = crc32c(0, slice->bytes, size);
        }
        if (!add_span(part, batch, slice->bytes + done, size, crc))
            return false;
        object->size += size;
        done += size;
    }
    stream->stored_bytes += total;
    return true;
}

static bool add_batch(s3ckpt_job *job, struct batch *batch)
{
    struct stream *stream = &job->stream;
    batch->users = 1;
    for (size_t i = 0; i < batch->plan->slice_count; i++)
        if (!add_slice(job, batch, &batch->slices[i]))
            return false;
    batch_release(batch);
    const struct stream_part *part = stream->filling;
    if (!part)
        return true;
    /* Very compressible data could tie up the window in one part. Only an object's last part may be short. */
    bool hoarding = part->batches.count > job->window * 3 / 4;
    bool ends_object = hoarding || part->number >= PARTS_PER_OBJECT || stream->next_batch == job->batch_count;
    return !ends_object || close_part(stream, true);
}

void stream_cut_parts(s3ckpt_job *job)
{
    struct stream *stream = &job->stream;
    while (!job->error.status && stream->next_batch < job->batch_count &&
           job->batches[stream->next_batch].state == BATCH_ENCODED) {
        if (!add_batch(job, &job->batches[stream->next_batch++])) {
            error_set(&job->error, S3CKPT_NO_MEMORY, "out of memory");
            cancel_request(&job->stop);
        }
    }
}

static s3ckpt_status complete(void *user, size_t index, const struct call *call)
{
    const s3ckpt_job *job = user;
    return upload_complete(job->stream.objects.items[index].upload, call);
}

s3ckpt_status stream_complete(s3ckpt_job *job, const struct call *call)
{
    return workers_each(job->engine->network, job->stream.objects.count, complete, job, call);
}

uint64_t *stream_object_sizes(const s3ckpt_job *job)
{
    uint64_t *sizes = calloc(job->stream.objects.count + 1, sizeof *sizes);
    for (size_t i = 0; sizes && i < job->stream.objects.count; i++)
        sizes[i] = job->stream.objects.items[i].size;
    return sizes;
}

void stream_end(s3ckpt_job *job)
{
    struct stream *stream = &job->stream;
    part_free(stream->filling);
    while (stream->waiting.count)
        part_free(stream->waiting.items[--stream->waiting.count]);
    for (size_t i = 0; stream->objects.items && i < stream->objects.count; i++)
        upload_end(stream->objects.items[i].upload);
    free(stream->waiting.items);
    free(stream->objects.items);
    stream->filling = NULL;
    stream->waiting.items = NULL;
    stream->objects.items = NULL;
}
