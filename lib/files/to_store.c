/*
 * An export to a store reads batches of parts from the checkpoint on the calling thread. Threads of its own
 * send each part as soon as it is filled. A batch takes half of the memory, so that the next one can be read
 * while it is sent.
 *
 * Each object carries a label that stands for its content. A later export of the same plan keeps the objects
 * that have their label, and resumes the uploads that were left open.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "codec/crc32c.h"
#include "engine/workers.h"
#include "files/export.h"
#include "files/fetch.h"
#include "files/names.h"
#include "store/upload.h"

#define PART_BYTES (8 * MIB)
/* A smaller part counts as this much memory, which bounds the number of parts in a batch. */
#define LEAST_PART_COST (64 * KIB)
#define MOST_SENDING_THREADS 64

/* This is one part of an upload, or a whole small file. */
struct export_part {
    struct task task;
    struct export_object *object;
    uint64_t begin, end;
    bool stored;                   /* An earlier export sent it. */
    char *data;                    /* This is set while the part is being filled or sent. */
    atomic_uint_least64_t missing; /* So many bytes are yet to be filled. */
};

struct export_object {
    struct sender *sender;
    const struct output *output;
    struct upload *upload;
    char label[24]; /* It is empty if the object cannot be resumed. */
    struct export_part *parts;
    size_t part_count;
    atomic_size_t unsent;
    bool exists, same_size, bookmarked; /* The listing of the destination sets these. */
    bool finished;                      /* An earlier export left the object whole. */
};

struct sender {
    struct exporter *exporter;
    struct store *store;
    struct export_object *objects; /* There is one for each output that is a file. */
    size_t object_count;
    json_t *object_of_key;
    struct workers *threads;
    struct cancel cancel; /* This stops the sending. */
    struct file_fetch batch;
    uint64_t batch_cost, batch_limit;

    pthread_mutex_t lock; /* The lock guards the members below. */
    pthread_cond_t sent;
    uint64_t held; /* This is the cost of the parts that are being filled or sent. */
    s3ckpt_error failure;
};

/* ---- What is there already ---- */

static s3ckpt_status lay_out(struct sender *sender, const struct output *output, uint64_t fingerprint)
{
    uint64_t size = MAX(PART_BYTES, (output->bytes / STORE_MAX_PARTS / MIB + 1) * MIB);
    struct export_object *object = &sender->objects[sender->object_count];
    *object = (struct export_object){.sender = sender, .output = output};
    json_t *number = json_integer((json_int_t)sender->object_count++);
    size_t count = MAX((output->bytes + size - 1) / size, 1);
    if (json_object_set_new_nocheck(sender->object_of_key, output->path, number) != 0 ||
        !(object->parts = calloc(count, sizeof *object->parts)) ||
        !(object->upload = upload_new(sender->store, output->path, size)))
        return fail_memory(sender->exporter->call.error);
    object->unsent = object->part_count = count;
    for (size_t i = 0; i < count; i++)
        object->parts[i] = (struct export_part){
            .object = object, .begin = i * size, .end = MIN((i + 1) * size, output->bytes)};
    sender->batch_limit = MAX(sender->batch_limit, size);
    uint64_t hash =
        hash_bytes(hash_bytes(fingerprint, &size, sizeof size), output->path, strlen(output->path));
    text_print(object->label, sizeof object->label, "%016jx", (uintmax_t)hash);
    return S3CKPT_OK;
}

/* Objects that were stored under other settings, such as another key, must not be kept. */
static uint64_t fingerprint_of(const struct exporter *exporter)
{
    const s3ckpt_s3_options *s3 = root_options(exporter->root)->s3;
    const char *settings[] = {s3->storage_class, s3->encryption, s3->kms_key_id};
    uint64_t hash = plan_fingerprint(&exporter->plan);
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        hash = settings[i] ? hash_bytes(hash, settings[i], strlen(settings[i]) + 1) : hash_mix(hash);
    return hash;
}

/* Returns the object whose key is this one without the suffix, or NULL. */
static struct export_object *find(const struct sender *sender, const char *key, const char *suffix)
{
    const json_t *number = text_ends(key, suffix)
                               ? json_object_getn(sender->object_of_key, key, strlen(key) - strlen(suffix))
                               : NULL;
    return number ? &sender->objects[json_integer_value(number)] : NULL;
}

static s3ckpt_status note_listed(void *user, const struct store_item *item, s3ckpt_error *error)
{
    (void)error;
    struct export_object *object = find(user, item->key, "");
    if (object) {
        object->exists = true;
        object->same_size = item->size == object->output->bytes;
    } else if ((object = find(user, item->key, UPLOAD_BOOKMARK))) {
        object->bookmarked = true;
    }
    return S3CKPT_OK;
}

static s3ckpt_status recognise(void *user, size_t index, const struct call *call)
{
    const struct sender *sender = user;
    struct export_object *object = &sender->objects[index];
    if (object->same_size && *object->label)
        TRY(sender->store->ops->has_label(sender->store, object->output->path, object->label,
                                          &object->finished, call));
    if (object->exists && !object->finished && !sender->exporter->plan.options->overwrite)
        return export_exists(sender->exporter, object->output, call->error);
    return S3CKPT_OK;
}

static s3ckpt_status take_up(void *user, size_t index, const struct call *call)
{
    struct export_object *object = &((const struct sender *)user)->objects[index];
    bool resumes = object->bookmarked && !object->finished && object->part_count > 1;
    if (*object->label)
        upload_set_label(object->upload, object->label);
    if (resumes)
        TRY(upload_begin(object->upload, call));
    else if (object->bookmarked)
        upload_discard(object->upload);
    for (size_t i = 0; i < object->part_count; i++) {
        struct export_part *part = &object->parts[i];
        part->stored = object->finished ||
                       (resumes && upload_has_part(object->upload, (uint32_t)i + 1, part->end - part->begin));
    }
    return S3CKPT_OK;
}

static s3ckpt_status examine(struct sender *sender)
{
    struct exporter *exporter = sender->exporter;
    const struct call *call = &exporter->call;
    bool overwrite = exporter->plan.options->overwrite, interrupted = false;
    /* A file of the checkpoint may have the name that another's bookmark would take. */
    for (size_t i = 0; i < sender->object_count; i++) {
        struct export_object *other = find(sender, sender->objects[i].output->path, UPLOAD_BOOKMARK);
        if (other)
            *other->label = '\0';
    }
    s3ckpt_error error;
    s3ckpt_status status = sender->store->ops->list(sender->store, "", false, note_listed, sender,
                                                    &(struct call){call->cancel, call->traffic, &error});
    if (status != S3CKPT_OK && !(status == S3CKPT_DENIED && overwrite))
        return error_copy(call->error, &error);

    /* If every file is there and none is being written, there is nothing to resume. */
    for (size_t i = 0; i < sender->object_count; i++)
        interrupted |= !sender->objects[i].same_size || sender->objects[i].bookmarked;
    if (!interrupted && !overwrite && sender->object_count)
        return export_exists(exporter, sender->objects[0].output, call->error);
    if (interrupted)
        TRY(root_run_each(exporter->root, sender->object_count, recognise, sender, call));
    return root_run_each(exporter->root, sender->object_count, take_up, sender, call);
}

/* ---- Sending ---- */

static uint64_t cost_of(const struct export_part *part)
{
    return MAX(part->end - part->begin, LEAST_PART_COST);
}

/* Whoever accounts for an object's last part completes it. */
static s3ckpt_status count_sent(struct export_object *object, const struct call *call)
{
    return atomic_fetch_sub(&object->unsent, 1) == 1 ? upload_complete(object->upload, call) : S3CKPT_OK;
}

static void send_part(struct task *task)
{
    struct export_part *part = CONTAINER_OF(task, struct export_part, task);
    struct export_object *object = part->object;
    struct sender *sender = object->sender;
    s3ckpt_error error;
    struct call call = {.cancel = &sender->cancel, .error = &error};
    struct iovec span = {part->data, part->end - part->begin};
    struct store_body body = {.spans = &span,
                              .span_count = 1,
                              .size = span.iov_len,
                              .crc32c = crc32c(0, span.iov_base, span.iov_len),
                              .bulk = true};
    size_t number = (size_t)(part - object->parts) + 1;
    s3ckpt_status status =
        upload_send(object->upload, (uint32_t)number, number == object->part_count, &body, &call);
    free(part->data);
    part->data = NULL;
    if (status == S3CKPT_OK) {
        export_advance(sender->exporter, body.size);
        status = count_sent(object, &call);
    }

    pthread_mutex_lock(&sender->lock);
    if (status != S3CKPT_OK && !atomic_exchange(&sender->cancel.requested, true))
        sender->failure = error;
    sender->held -= cost_of(part);
    pthread_cond_signal(&sender->sent);
    pthread_mutex_unlock(&sender->lock);
}

static int fill_part(void *user, uint64_t at, const void *data, size_t size)
{
    struct export_part *part = user;
    struct sender *sender = part->object->sender;
    if (sender->cancel.requested)
        return ECANCELED;
    memcpy(part->data + (at - part->begin), data, size);
    if (atomic_fetch_sub(&part->missing, size) == size)
        workers_submit(sender->threads, &part->task);
    return 0;
}

/* Reads the batch, and then waits until parts hold at most `room` of the memory. */
static s3ckpt_status end_batch(struct sender *sender, uint64_t room)
{
    struct exporter *exporter = sender->exporter;
    s3ckpt_status status = fetch_finish(&sender->batch, &exporter->plan, S3CKPT_OK, exporter->call.error);
    sender->batch_cost = 0;
    pthread_mutex_lock(&sender->lock);
    while (status == S3CKPT_OK && sender->held > room)
        status = cancel_wait(&sender->cancel, &sender->sent, &sender->lock, exporter->call.error);
    pthread_mutex_unlock(&sender->lock);
    return status ? status : cancel_check(&sender->cancel, exporter->call.error);
}

static s3ckpt_status add_to_batch(struct sender *sender, struct export_part *part)
{
    s3ckpt_error *error = sender->exporter->call.error;
    if (sender->batch_cost + cost_of(part) > sender->batch_limit)
        TRY(end_batch(sender, sender->batch_limit));
    part->task.run = send_part;
    part->missing = part->end - part->begin;
    if (!(part->data = malloc(part->missing + 1)))
        return fail_memory(error);
    sender->batch_cost += cost_of(part);
    pthread_mutex_lock(&sender->lock);
    sender->held += cost_of(part);
    pthread_mutex_unlock(&sender->lock);
    if (part->begin < part->end)
        return fetch_add(&sender->batch, part->object->output, part->begin, part->end, fill_part, part,
                         error);
    workers_submit(sender->threads, &part->task);
    return S3CKPT_OK;
}

static s3ckpt_status send_all(struct sender *sender)
{
    uint64_t recovered = 0;
    for (size_t i = 0; i < sender->object_count; i++)
        for (const struct export_part *part = sender->objects[i].parts,
                                      *end = part + sender->objects[i].part_count;
             part < end; part++)
            recovered += part->stored ? part->end - part->begin : 0;
    export_advance(sender->exporter, recovered);

    for (size_t i = 0; i < sender->object_count; i++) {
        struct export_object *object = &sender->objects[i];
        /* An index appears only after its shards. */
        if (text_ends(object->output->path, INDEX_SUFFIX))
            TRY(end_batch(sender, 0));
        for (size_t j = 0; j < object->part_count; j++)
            TRY(object->parts[j].stored ? count_sent(object, &sender->exporter->call)
                                        : add_to_batch(sender, &object->parts[j]));
    }
    return end_batch(sender, 0);
}

static s3ckpt_status set_up(struct sender *sender)
{
    struct exporter *exporter = sender->exporter;
    const s3ckpt_options *options = root_options(exporter->root);
    s3ckpt_error *error = exporter->call.error;
    struct store *store;
    TRY(store_open(&store, exporter->destination, options->s3, root_log(exporter->root), error));
    sender->store = store;
    sender->objects = calloc(exporter->plan.outputs.count + 1, sizeof *sender->objects);
    sender->object_of_key = json_object();
    sender->threads = workers_new("s3ckpt-export", MIN(options->connections, MOST_SENDING_THREADS), true);
    if (!sender->objects || !sender->object_of_key || !sender->threads)
        return fail_threads(error);
    uint64_t fingerprint = fingerprint_of(exporter);
    for (size_t i = 0; i < exporter->plan.outputs.count; i++)
        if (!exporter->plan.outputs.items[i].folder)
            TRY(lay_out(sender, &exporter->plan.outputs.items[i], fingerprint));
    return S3CKPT_OK;
}

s3ckpt_status export_to_store(struct exporter *exporter)
{
    struct sender sender = {.exporter = exporter,
                            .cancel = {.parent = exporter->call.cancel},
                            .batch_limit = exporter->memory_bytes / 2,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .sent = PTHREAD_COND_INITIALIZER};
    s3ckpt_status status = set_up(&sender);
    if (status == S3CKPT_OK)
        status = examine(&sender);
    if (status == S3CKPT_OK)
        status = send_all(&sender);
    cancel_request(&sender.cancel);
    status = fetch_finish(&sender.batch, &exporter->plan, status, exporter->call.error);
    workers_free(sender.threads);
    if (sender.failure.status)
        status = error_copy(exporter->call.error, &sender.failure);

    bool left_open = false;
    for (size_t i = 0; i < sender.object_count; i++) {
        struct export_object *object = &sender.objects[i];
        if (object->upload && upload_is_resumable(object->upload) && !export_may_resume(status))
            upload_discard(object->upload);
        left_open |= object->upload && upload_is_resumable(object->upload);
        upload_end(object->upload);
        for (size_t j = 0; j < object->part_count; j++)
            free(object->parts[j].data);
        free(object->parts);
    }
    if (left_open && status == S3CKPT_CANCELLED)
        error_append(exporter->call.error, ". The same restore goes on from here.");
    if (sender.store)
        sender.store->ops->close(sender.store);
    json_decref(sender.object_of_key);
    free(sender.objects);
    pthread_cond_destroy(&sender.sent);
    return status;
}
