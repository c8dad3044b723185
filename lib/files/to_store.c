/* An export to a store goes window by window: fill the memory from the checkpoint, then send it in parts. */
#include <stdlib.h>
#include <string.h>

#include "codec/crc32c.h"
#include "files/export.h"
#include "files/fetch.h"
#include "files/names.h"

#define PART_BYTES (16 * MIB)
#define WINDOW_BYTES (256 * MIB)

/* One part of an upload, or a whole small file. */
struct slot {
    size_t output;
    uint64_t begin, end;
    uint32_t number; /* 0 for a whole file */
    char *data;
};

struct sender {
    struct exporter *exporter;
    const struct output *outputs;
    struct store *store;
    struct store_upload **uploads; /* by output */
    json_t *output_of_key;
    ARRAY(struct slot) slots;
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

static int fill_slot(void *user, uint64_t at, const void *data, size_t size)
{
    const struct slot *slot = user;
    memcpy(slot->data + (at - slot->begin), data, size);
    return 0;
}

static s3ckpt_status send_slot(void *user, size_t index, const struct call *call)
{
    const struct sender *sender = user;
    const struct slot *slot = &sender->slots.items[index];
    struct store *store = sender->store;
    struct iovec span = {slot->data, slot->end - slot->begin};
    struct store_body body = {&span, 1, span.iov_len, crc32c(0, span.iov_base, span.iov_len), true};
    TRY(slot->number ? store->ops->upload_part(sender->uploads[slot->output], slot->number, &body, call)
                     : store->ops->put(store, sender->outputs[slot->output].path, &body, call));
    export_advance(sender->exporter, body.size);
    return S3CKPT_OK;
}

static s3ckpt_status send_window(struct sender *sender)
{
    struct exporter *exporter = sender->exporter;
    struct fetch fetch = {0};
    s3ckpt_status status = S3CKPT_OK;
    for (size_t i = 0; status == S3CKPT_OK && i < sender->slots.count; i++) {
        struct slot *slot = &sender->slots.items[i];
        status = fetch_add(&fetch, &sender->outputs[slot->output], slot->begin, slot->end, fill_slot, slot,
                           exporter->call.error);
    }
    TRY(fetch_finish(&fetch, &exporter->plan, status, exporter->call.error));
    TRY(workers_each(exporter->root->network, sender->slots.count, send_slot, sender, &exporter->call));

    for (size_t i = 0; i < sender->slots.count; i++) {
        const struct slot *slot = &sender->slots.items[i];
        if (slot->number && slot->end == sender->outputs[slot->output].bytes)
            TRY(sender->store->ops->upload_complete(sender->uploads[slot->output], &exporter->call));
    }
    sender->slots.count = 0;
    sender->used = 0;
    return S3CKPT_OK;
}

static s3ckpt_status send_output(struct sender *sender, size_t index)
{
    const struct output *output = &sender->outputs[index];
    const struct call *call = &sender->exporter->call;
    uint64_t size = part_size(output);
    if (name_ends_with(output->path, INDEX_SUFFIX))
        TRY(send_window(sender));
    if (output->bytes > size)
        TRY(sender->store->ops->upload_begin(sender->store, output->path, size, &sender->uploads[index],
                                             call));

    struct slot slot = {.output = index};
    do {
        slot.begin = slot.end;
        slot.end = MIN(slot.begin + size, output->bytes);
        slot.number += output->bytes > size;
        if (slot.end - slot.begin > sender->capacity - sender->used)
            TRY(send_window(sender));
        slot.data = sender->window + sender->used;
        sender->used += slot.end - slot.begin;
        if (!array_push(&sender->slots, slot))
            return fail_memory(call->error);
    } while (slot.end < output->bytes);
    return S3CKPT_OK;
}

static s3ckpt_status send_all(struct sender *sender)
{
    struct exporter *exporter = sender->exporter;
    const struct export_plan *plan = &exporter->plan;
    uint64_t budget = exporter->root->options.memory_budget;
    sender->capacity = budget ? MIN(WINDOW_BYTES, budget / 2) : WINDOW_BYTES;
    for (size_t i = 0; i < plan->outputs.count; i++)
        sender->capacity = MAX(sender->capacity, part_size(&sender->outputs[i]));
    sender->capacity = MIN(sender->capacity, plan->bytes);
    sender->window = malloc(sender->capacity + 1);
    sender->uploads = (struct store_upload **)calloc(plan->outputs.count + 1, sizeof(struct store_upload *));
    sender->output_of_key = json_object();
    if (!sender->window || !sender->uploads || !sender->output_of_key)
        return fail_memory(exporter->call.error);

    TRY(store_open(&sender->store, exporter->destination, exporter->root->options.s3, &exporter->root->log,
                   exporter->call.error));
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
            if (sender.uploads[i])
                sender.store->ops->upload_end(sender.uploads[i]);
        sender.store->ops->close(sender.store);
    }
    json_decref(sender.output_of_key);
    free((void *)sender.uploads);
    free(sender.slots.items);
    free(sender.window);
    return status;
}
