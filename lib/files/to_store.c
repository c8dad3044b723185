/* An export to a store goes window by window: fill the memory from the checkpoint, then send it in parts. */
#include <stdlib.h>
#include <string.h>

#include "codec/crc32c.h"
#include "files/export.h"
#include "files/fetch.h"
#include "files/names.h"
#include "store/upload.h"

#define PART_BYTES (16 * MIB)
#define WINDOW_BYTES (256 * MIB)

/* This is one part of an upload, or a whole small file. */
struct export_part {
    size_t output;
    uint64_t begin, end;
    uint32_t number;
    char *data;
};

struct sender {
    struct exporter *exporter;
    const struct output *outputs;
    struct store *store;
    struct upload **uploads; /* There is one upload for each output. */
    json_t *output_of_key;
    ARRAY(struct export_part) parts;
    char *window;
    uint64_t capacity, used;
};

static uint64_t part_size(const struct output *output)
{
    return MAX(PART_BYTES, (output->bytes / STORE_MAX_PARTS / MIB + 1) * MIB);
}

static s3ckpt_status refuse_existing(void *user, const struct store_item *item, s3ckpt_error *error)
{
    const struct sender *sender = user;
    const json_t *place = json_object_get(sender->output_of_key, item->key);
    if (!place)
        return S3CKPT_OK;
    return export_exists(sender->exporter, &sender->outputs[json_integer_value(place)], error);
}

static s3ckpt_status check_destination(struct sender *sender)
{
    const struct exporter *exporter = sender->exporter;
    if (exporter->plan.options->overwrite)
        return S3CKPT_OK;
    for (size_t i = 0; i < exporter->plan.outputs.count; i++)
        if (json_object_set_new_nocheck(sender->output_of_key, sender->outputs[i].path,
                                        json_integer((json_int_t)i)) != 0)
            return fail_memory(exporter->call.error);
    return sender->store->ops->list(sender->store, "", false, refuse_existing, sender, &exporter->call);
}

static int fill_part(void *user, uint64_t at, const void *data, size_t size)
{
    const struct export_part *part = user;
    memcpy(part->data + (at - part->begin), data, size);
    return 0;
}

static s3ckpt_status send_part(void *user, size_t index, const struct call *call)
{
    const struct sender *sender = user;
    const struct export_part *part = &sender->parts.items[index];
    struct iovec span = {part->data, part->end - part->begin};
    struct store_body body = {&span, 1, span.iov_len, crc32c(0, span.iov_base, span.iov_len), true};
    bool last = part->end == sender->outputs[part->output].bytes;
    TRY(upload_send(sender->uploads[part->output], part->number, last, &body, call));
    export_advance(sender->exporter, body.size);
    return S3CKPT_OK;
}

static s3ckpt_status send_window(struct sender *sender)
{
    struct exporter *exporter = sender->exporter;
    struct file_fetch fetch = {0};
    s3ckpt_status status = S3CKPT_OK;
    for (size_t i = 0; status == S3CKPT_OK && i < sender->parts.count; i++) {
        struct export_part *part = &sender->parts.items[i];
        status = fetch_add(&fetch, &sender->outputs[part->output], part->begin, part->end, fill_part, part,
                           exporter->call.error);
    }
    TRY(fetch_finish(&fetch, &exporter->plan, status, exporter->call.error));
    TRY(root_run_each(exporter->root, sender->parts.count, send_part, sender, &exporter->call));

    for (size_t i = 0; i < sender->parts.count; i++) {
        const struct export_part *part = &sender->parts.items[i];
        if (part->end < sender->outputs[part->output].bytes)
            continue;
        TRY(upload_complete(sender->uploads[part->output], &exporter->call));
        upload_end(sender->uploads[part->output]);
        sender->uploads[part->output] = NULL;
    }
    sender->parts.count = 0;
    sender->used = 0;
    return S3CKPT_OK;
}

static s3ckpt_status send_output(struct sender *sender, size_t index)
{
    const struct output *output = &sender->outputs[index];
    const struct call *call = &sender->exporter->call;
    uint64_t size = part_size(output);
    if (text_ends(output->path, INDEX_SUFFIX))
        TRY(send_window(sender));
    if (!(sender->uploads[index] = upload_new(sender->store, output->path, size)))
        return fail_memory(call->error);

    struct export_part part = {.output = index};
    do {
        part.begin = part.end;
        part.end = MIN(part.begin + size, output->bytes);
        part.number++;
        if (part.end - part.begin > sender->capacity - sender->used)
            TRY(send_window(sender));
        part.data = sender->window + sender->used;
        sender->used += part.end - part.begin;
        if (!array_push(&sender->parts, part))
            return fail_memory(call->error);
    } while (part.end < output->bytes);
    return S3CKPT_OK;
}

static s3ckpt_status send_all(struct sender *sender)
{
    struct exporter *exporter = sender->exporter;
    const struct export_plan *plan = &exporter->plan;
    uint64_t budget = root_options(exporter->root)->memory_budget;
    sender->capacity = budget ? MIN(WINDOW_BYTES, budget / 2) : WINDOW_BYTES;
    for (size_t i = 0; i < plan->outputs.count; i++)
        sender->capacity = MAX(sender->capacity, part_size(&sender->outputs[i]));
    sender->capacity = MIN(sender->capacity, plan->bytes);
    sender->window = malloc(sender->capacity + 1);
    sender->uploads = (struct upload **)calloc(plan->outputs.count + 1, sizeof(struct upload *));
    sender->output_of_key = json_object();
    if (!sender->window || !sender->uploads || !sender->output_of_key)
        return fail_memory(exporter->call.error);

    TRY(store_open(&sender->store, exporter->destination, root_options(exporter->root)->s3,
                   root_log(exporter->root), exporter->call.error));
    TRY(check_destination(sender));
    export_advance(exporter, 0);
    for (size_t i = 0; i < plan->outputs.count; i++)
        if (!sender->outputs[i].folder)
            TRY(send_output(sender, i));
    return send_window(sender);
}

s3ckpt_status export_to_store(struct exporter *exporter)
{
    struct sender sender = {.exporter = exporter, .outputs = exporter->plan.outputs.items};
    s3ckpt_status status = send_all(&sender);
    if (sender.store) {
        for (size_t i = 0; i < exporter->plan.outputs.count; i++)
            upload_end(sender.uploads[i]);
        sender.store->ops->close(sender.store);
    }
    json_decref(sender.output_of_key);
    free((void *)sender.uploads);
    free(sender.parts.items);
    free(sender.window);
    return status;
}
