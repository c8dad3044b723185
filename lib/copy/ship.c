#include "copy/ship.h"

#include <inttypes.h>
#include <string.h>

#include "codec/crc32c.h"
#include "store/upload.h"

#define STREAMED_PART (8 * MIB)
#define SERVER_PART (64 * MIB)

struct consignment {
    const struct outgoing_object *object;
    bool on_server;
    uint64_t part_size;
    size_t first_part, part_count; /* The parts of all consignments are numbered in one sequence. */
    char label[24];
    struct upload *upload;
    atomic_size_t parts_left;
};

struct shipment {
    const struct passage *passage;
    ARRAY(struct consignment) consignments;
    size_t parts;
    uint64_t largest_buffer;

    pthread_mutex_t lock; /* It guards the count of bytes here, and those of the passage. */
    uint64_t done, total;
};

static void count_bytes(struct shipment *shipment, uint64_t *how, uint64_t bytes)
{
    const s3ckpt_copy_options *options = shipment->passage->options;
    LOCKED(&shipment->lock);
    *how += bytes;
    shipment->done += bytes;
    if (options->progress)
        options->progress(options->user, shipment->done, shipment->total);
}

static s3ckpt_status read_part(struct store *from, const struct outgoing_object *object, uint64_t start,
                               uint64_t size, struct buffer *bytes, const struct call *call)
{
    if (!buffer_extend(bytes, size))
        return fail_memory(call->error);
    buffer_truncate(bytes, 0);
    if (!object->extents.count)
        buffer_append(bytes, object->content.data + start, size);
    FOR_EACH (const struct extent, extent, object->extents) {
        uint64_t skipped = MIN(start, extent->size), taken = MIN(extent->size - skipped, size - bytes->size);
        start -= skipped;
        if (taken)
            TRY(from->ops->get(from, object->source.text, extent->offset + skipped, taken, store_append,
                               bytes, call));
    }
    return S3CKPT_OK;
}

static s3ckpt_status send_part(struct shipment *shipment, struct consignment *consignment, size_t part,
                               const struct call *call)
{
    const struct passage *passage = shipment->passage;
    const struct outgoing_object *object = consignment->object;
    uint64_t start = part * consignment->part_size, size = MIN(object->size - start, consignment->part_size);
    uint32_t number = (uint32_t)part + 1;
    if (consignment->label[0]) {
        TRY(upload_begin(consignment->upload, call));
        if (!object->suspect && upload_has_part(consignment->upload, number, size)) {
            count_bytes(shipment, &passage->copied->resumed_bytes, size);
            return S3CKPT_OK;
        }
    }
    if (consignment->on_server) {
        struct store_range range = {passage->from, object->source.text,
                                    object->extents.items[0].offset + start, size};
        TRY(upload_copy(consignment->upload, number, &range, call));
        count_bytes(shipment, &passage->copied->server_bytes, size);
        return S3CKPT_OK;
    }
    SCOPED(buffer_free) struct buffer bytes = {0};
    TRY(read_part(passage->from, object, start, size, &bytes, call));
    struct store_body body = {&(struct iovec){bytes.data, size}, 1, size, crc32c(0, bytes.data, size),
                              object->bulk};
    TRY(upload_send(consignment->upload, number, number == consignment->part_count, &body, call));
    count_bytes(shipment, &passage->copied->streamed_bytes, size);
    return S3CKPT_OK;
}

static int by_part(const void *wanted, const void *candidate)
{
    size_t part = *(const size_t *)wanted;
    const struct consignment *consignment = candidate;
    return part < consignment->first_part ? -1 : part >= consignment->first_part + consignment->part_count;
}

/* Whoever sends an object's last part completes it, so few uploads are open at a time. */
static s3ckpt_status ship_part(void *user, size_t part, const struct call *call)
{
    struct shipment *shipment = user;
    struct consignment *consignment = array_find(&shipment->consignments, &part, by_part);
    TRY(send_part(shipment, consignment, part - consignment->first_part, call));
    if (atomic_fetch_sub(&consignment->parts_left, 1) != 1)
        return S3CKPT_OK;
    TRY(upload_complete(consignment->upload, call));
    upload_end(consignment->upload);
    consignment->upload = NULL;
    return S3CKPT_OK;
}

static size_t width(void *user)
{
    const struct shipment *shipment = user;
    const struct passage *passage = shipment->passage;
    size_t wanted = MAX(engine_connections(passage->engine, passage->from, false),
                        engine_connections(passage->engine, passage->to, true));
    uint64_t buffers = passage->engine->options->memory_budget / MAX(shipment->largest_buffer, 1);
    return MAX(MIN(wanted, buffers), 1);
}

/* Stores refuse in too many ways to tell apart, so this tries one small part, and then aborts its upload. */
static s3ckpt_status try_server(const struct passage *passage, const struct outgoing_object *object,
                                bool *works, const struct call *call)
{
    struct store *to = passage->to;
    *works = false;
    if (!store_shares_server(to, passage->from))
        return S3CKPT_OK;
    s3ckpt_error error;
    const struct call quiet = {call->cancel, call->traffic, &error};
    SCOPED(buffer_free) struct buffer id = {0};
    struct store_upload *upload;
    if (to->ops->upload_resume(to, object->key.text, "trial", true, &id, &upload, &quiet) == S3CKPT_OK) {
        struct store_range whole = {passage->from, object->source.text, 0, MIN(object->size, STORE_MIN_PART)};
        *works = to->ops->upload_copy(upload, 1, &whole, &quiet) == S3CKPT_OK;
        to->ops->upload_end(upload);
        to->ops->abort_upload(to, object->key.text, id.data, BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL));
    }
    if (!*works)
        log_print(&passage->engine->log, S3CKPT_LOG_INFO,
                  "the data goes through this machine, since the store did not copy it: %s", error.message);
    return cancel_check(call->cancel, call->error);
}

/* A store copies no range out of an object of under 5 MiB, and such a one is as quickly sent. */
static bool suits_server(const struct outgoing_object *object)
{
    return object->bulk && object->extents.count == 1 && object->size > STORE_MIN_PART;
}

static s3ckpt_status consign(struct shipment *shipment, const struct outgoing_object *object, bool on_server,
                             s3ckpt_error *error)
{
    const struct passage *passage = shipment->passage;
    uint64_t asked = passage->engine->options->part_size, usual = on_server ? SERVER_PART : STREAMED_PART;
    uint64_t part_size = MAX(asked ? asked : usual, object->size / STORE_MAX_PARTS + 1);
    size_t parts = MAX((object->size + part_size - 1) / part_size, 1);
    struct consignment *consignment = &shipment->consignments.items[shipment->consignments.count++];
    *consignment = (struct consignment){.object = object,
                                        .on_server = on_server,
                                        .part_size = part_size,
                                        .first_part = shipment->parts,
                                        .part_count = parts,
                                        .upload = upload_new(passage->to, object->key.text, part_size),
                                        .parts_left = parts};
    if (!consignment->upload)
        return fail_memory(error);
    shipment->parts += parts;
    if (!on_server)
        shipment->largest_buffer = MAX(shipment->largest_buffer, MIN(part_size, object->size));
    /* A key stands for one content, so the label need only tell how that is cut up and sent. */
    if (on_server || (parts > 1 && store_is_remote(passage->to))) {
        text_print(consignment->label, sizeof consignment->label, "%s%" PRIu64, on_server ? "copy" : "send",
                   part_size);
        upload_set_label(consignment->upload, consignment->label);
    }
    if (on_server)
        upload_set_copied(consignment->upload);
    return S3CKPT_OK;
}

static s3ckpt_status run(struct shipment *shipment, const outgoing_list *objects, const struct folder *folder,
                         const struct call *call)
{
    const struct passage *passage = shipment->passage;
    bool server_asked = false, server_copies = false;
    uint64_t present = 0;
    if (!array_reserve(&shipment->consignments, objects->count))
        return fail_memory(call->error);
    FOR_EACH (const struct outgoing_object, object, *objects) {
        shipment->total += object->size;
        if (!object->suspect &&
            folder_expect((void *)folder, object->key.text, object->size, NULL) == S3CKPT_OK) {
            present += object->size;
            continue;
        }
        if (suits_server(object) && !server_asked)
            TRY(try_server(passage, object, &server_copies, call));
        server_asked |= suits_server(object);
        TRY(consign(shipment, object, server_copies && suits_server(object), call->error));
    }
    count_bytes(shipment, &passage->copied->resumed_bytes, present);
    return workers_each_within(passage->engine->network, width, shipment->parts, ship_part, shipment, call);
}

s3ckpt_status ship(const struct passage *passage, const outgoing_list *objects, const struct folder *folder,
                   const struct call *call)
{
    struct shipment shipment = {.passage = passage, .lock = PTHREAD_MUTEX_INITIALIZER};
    s3ckpt_status status = run(&shipment, objects, folder, call);
    FOR_EACH (struct consignment, consignment, shipment.consignments)
        upload_end(consignment->upload);
    free(shipment.consignments.items);
    return status;
}
