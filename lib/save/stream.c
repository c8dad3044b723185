#include "save/stream.h"

#include <stdlib.h>
#include <string.h>

#include "codec/crc32c.h"
#include "format/limits.h"
#include "pipeline/pool.h"
#include "save/job.h"

/* A new object begins at the first batch after this many parts, well short of the store's limit. */
enum { PARTS_PER_OBJECT = 2000 };

struct object {
    uint32_t number, part_count;
    uint64_t size;
    pthread_mutex_t beginning;
    struct store_upload *upload; /* NULL for an object of one part, which is a plain put */
};

struct part {
    struct task task;
    s3ckpt_job *job;
    struct object *object;
    uint32_t number;
    bool whole_object;
    ARRAY(struct iovec) spans;
    ARRAY(struct batch *) batches;
    uint64_t size, raw_size;
    uint32_t crc32c;
};

uint64_t stream_part_size(const s3ckpt_root *root, uint64_t bytes)
{
    const s3ckpt_options *options = &root->options;
    /* Many ranks must stay under a store's request rate, and a small shard should still use its connections.
     */
    uint64_t small = (uint64_t)MAX(root->nearby_connections, 16) * 32 * MIB;
    uint64_t size = options->world_size >= 1024  ? 64 * MIB
                    : options->world_size >= 128 ? 32 * MIB
                    : bytes < small              ? 8 * MIB
                                                 : 16 * MIB;
    if (options->part_size)
        size = options->part_size;
    return MAX(MIN(size, options->memory_budget / 4), STORE_MIN_PART);
}

size_t stream_window(const s3ckpt_root *root, uint64_t part_size, size_t connections)
{
    return part_size * (connections + 4) * 3 / 2 / pool_block_size(root->pool);
}

static struct key object_key(const s3ckpt_job *job, const struct object *object)
{
    const struct commit *commit = &job->commit;
    return key_data(commit->name, commit->save,
                    (struct writer_id){(uint32_t)job->root->options.rank, commit->nonce}, object->number);
}

static void part_free(struct part *part)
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
    pool_give(job->root->pool, batch->block);
    batch->block = NULL;
    if (job->submitted - job->stream.blocks_released++ == job->window)
        pthread_cond_broadcast(&job->changed);
}

static s3ckpt_status send_part(struct part *part, const struct call *call)
{
    struct store *store = part->job->root->store;
    struct object *object = part->object;
    struct key key = object_key(part->job, object);
    struct store_body body = {part->spans.items, part->spans.count, part->size, part->crc32c, true};
    TRY(cancel_check(call->cancel, call->error));
    if (part->whole_object)
        return store->ops->put(store, key.text, &body, call);

    pthread_mutex_lock(&object->beginning);
    s3ckpt_status status = cancel_check(call->cancel, call->error);
    if (!status && !object->upload)
        status =
            store->ops->upload_begin(store, key.text, part->job->stream.part_size, &object->upload, call);
    if (status)
        job_fail(part->job, call->error); /* before the next part tries to begin it again */
    pthread_mutex_unlock(&object->beginning);
    return status ? status : store->ops->upload_part(object->upload, part->number, &body, call);
}

static void upload(struct task *task);

static void send_waiting(s3ckpt_job *job)
{
    struct stream *stream = &job->stream;
    while (stream->open && stream->waiting.count &&
           stream->parts_pending - stream->waiting.count < job->encoding.connections) {
        struct part **parts = stream->waiting.items;
        job_submit(job, job->root->network, &parts[0]->task, upload);
        memmove(parts, parts + 1, --stream->waiting.count * sizeof(struct part *));
    }
}

static void upload(struct task *task)
{
    struct part *part = CONTAINER_OF(task, struct part, task);
    s3ckpt_job *job = part->job;
    s3ckpt_error error;
    if (send_part(part, &(struct call){&job->stop, &job->traffic, &error}) == S3CKPT_OK)
        log_progress(&job->root->log, &job->bytes_done, part->raw_size, job->plan.bytes);
    else
        job_fail(job, &error);
    pthread_mutex_lock(&job->lock);
    for (size_t i = 0; i < part->batches.count; i++)
        batch_release(part->batches.items[i]);
    job->stream.raw_bytes_ended += part->raw_size;
    part_free(part);
    job->stream.parts_pending--;
    job->stream.parts_ended++;
    send_waiting(job);
    encode_more(job);
    job_task_ended(job);
    pthread_mutex_unlock(&job->lock);
}

/* The functions that return bool do so to tell that memory sufficed. */

static bool emit(s3ckpt_job *job, bool last)
{
    struct stream *stream = &job->stream;
    struct part *part = stream->filling;
    part->whole_object = last && part->number == 1;
    if (!array_push(&stream->waiting, part))
        return false;
    stream->filling = NULL;
    stream->parts_pending++;
    send_waiting(job);
    return true;
}

/* A full part is held until more bytes come, since only then is it known not to be its object's last. */
static bool make_room(s3ckpt_job *job)
{
    struct stream *stream = &job->stream;
    if (stream->filling && stream->filling->size < stream->part_size)
        return true;
    struct object *object = stream->filling ? stream->filling->object : NULL;
    if (object && !emit(job, false))
        return false;
    if (!object) {
        object = stream->objects.count < LIMIT_OBJECTS && array_reserve(&stream->objects, 1)
                     ? malloc(sizeof *object)
                     : NULL;
        if (!object)
            return false;
        *object = (struct object){.number = (uint32_t)stream->objects.count,
                                  .beginning = PTHREAD_MUTEX_INITIALIZER};
        stream->objects.items[stream->objects.count++] = object;
    }
    stream->filling = malloc(sizeof *stream->filling);
    if (stream->filling)
        *stream->filling = (struct part){.job = job, .object = object, .number = ++object->part_count};
    return stream->filling != NULL;
}

static bool add_span(struct part *part, struct batch *batch, const char *bytes, size_t size, uint32_t crc)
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
    part->object->size += size;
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
        struct part *part = stream->filling;
        size_t size = MIN(total - done, stream->part_size - part->size);
        /* A chunk lies in at most two parts. The second one's checksum follows from the whole's and the
         * first's. */
        uint32_t crc = done ? slice->stored_crc32c ^ crc32c_join(front_crc, 0, size) : slice->stored_crc32c;
        if (!done) {
            slice->chunk.object = part->object->number;
            slice->chunk.offset = part->object->size;
            part->raw_size += slice->chunk.raw_size;
            if (size < total)
                crc = front_crc = crc32c(0, slice->bytes, size);
        }
        if (!add_span(part, batch, slice->bytes + done, size, crc))
            return false;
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
    const struct part *part = stream->filling;
    if (!part)
        return true;
    /* A part that would take most of the window to fill ends its object early, since only a last part may be
     * short. */
    bool hoarding = part->batches.count > job->window * 3 / 4;
    return hoarding || part->number >= PARTS_PER_OBJECT || stream->next_batch == job->batch_count
               ? emit(job, true)
               : true;
}

void stream_advance(s3ckpt_job *job)
{
    struct stream *stream = &job->stream;
    while (!job->error.status && stream->next_batch < job->batch_count &&
           job->batches[stream->next_batch].stage == BATCH_ENCODED) {
        if (!add_batch(job, &job->batches[stream->next_batch++])) {
            error_set(&job->error, S3CKPT_NO_MEMORY, "out of memory");
            cancel_request(&job->stop);
        }
    }
}

void stream_open(s3ckpt_job *job)
{
    struct stream *stream = &job->stream;
    pthread_mutex_lock(&job->lock);
    stream->open = true;
    encode_aim(job);
    send_waiting(job);
    pthread_mutex_unlock(&job->lock);
}

static s3ckpt_status complete(void *user, size_t index, const struct call *call)
{
    const s3ckpt_job *job = user;
    struct store_upload *upload = job->stream.objects.items[index]->upload;
    return upload ? job->root->store->ops->upload_complete(upload, call) : S3CKPT_OK;
}

s3ckpt_status stream_complete(s3ckpt_job *job, uint64_t **sizes, const struct call *call)
{
    const struct stream *stream = &job->stream;
    *sizes = calloc(stream->objects.count + 1, sizeof **sizes);
    if (!*sizes)
        return fail_memory(call->error);
    for (size_t i = 0; i < stream->objects.count; i++)
        (*sizes)[i] = stream->objects.items[i]->size;
    return workers_each(job->root->network, stream->objects.count, complete, job, call);
}

void stream_end(s3ckpt_job *job)
{
    struct stream *stream = &job->stream;
    part_free(stream->filling);
    for (size_t i = 0; i < stream->waiting.count; i++)
        part_free(stream->waiting.items[i]);
    for (size_t i = 0; i < stream->objects.count; i++) {
        struct object *object = stream->objects.items[i];
        if (object->upload)
            job->root->store->ops->upload_end(object->upload);
        pthread_mutex_destroy(&object->beginning);
        free(object);
    }
    free(stream->waiting.items);
    free(stream->objects.items);
}
