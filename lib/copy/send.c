#include "copy/send.h"

#include <inttypes.h>
#include <string.h>

#include "codec/crc32c.h"
#include "store/upload.h"

#define STREAMED_PART (8 * MIB)
#define SERVER_PART (64 * MIB)

struct object_upload {
    const struct outgoing_object *object;
    bool on_server;
    uint64_t part_size;
    size_t first_part, part_count; /* The parts of all objects are numbered in one sequence. */
    char label[24];
    struct upload *upload;
    atomic_size_t parts_left;
};

struct sender {
    const struct copy_route *route;
    ARRAY(struct object_upload) uploads;
    size_t parts;
    uint64_t largest_buffer;

    pthread_mutex_t lock; /* It guards the count of bytes here, and those of the route. */
    uint64_t done, total;
};

static void count_bytes(struct sender *sender, uint64_t *how, uint64_t bytes)
{
    const s3ckpt_copy_options *options = sender->route->options;
    LOCKED(&sender->lock);
    *how += bytes;
    sender->done += bytes;
    if (options->progress)
        options->progress(options->user, sender->done, sender->total);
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

static s3ckpt_status send_part(struct sender *sender, struct object_upload *item, size_t part,
                               const struct call *call)
{
    const struct copy_route *route = sender->route;
    const struct outgoing_object *object = item->object;
    uint64_t start = part * item->part_size, size = MIN(object->size - start, item->part_size);
    uint32_t number = (uint32_t)part + 1;
    if (item->label[0]) {
        TRY(upload_begin(item->upload, call));
        if (!object->suspect && upload_has_part(item->upload, number, size)) {
            count_bytes(sender, &route->copied->resumed_bytes, size);
            return S3CKPT_OK;
        }
    }
    if (item->on_server) {
        struct store_range range = {route->from, object->source.text, object->extents.items[0].offset + start,
                                    size};
        TRY(upload_copy(item->upload, number, &range, call));
        count_bytes(sender, &route->copied->server_bytes, size);
        return S3CKPT_OK;
    }
    SCOPED(buffer_free) struct buffer bytes = {0};
    TRY(read_part(route->from, object, start, size, &bytes, call));
    struct store_body body = {&(struct iovec){bytes.data, size}, 1, size, crc32c(0, bytes.data, size),
                              object->bulk};
    TRY(upload_send(item->upload, number, number == item->part_count, &body, call));
    count_bytes(sender, &route->copied->streamed_bytes, size);
    return S3CKPT_OK;
}

static int by_part(const void *wanted, const void *candidate)
{
    size_t part = *(const size_t *)wanted;
    const struct object_upload *item = candidate;
    return part < item->first_part ? -1 : part >= item->first_part + item->part_count;
}

/* Whoever sends an object's last part completes it, so few uploads are open at a time. */
static s3ckpt_status send_and_complete(void *user, size_t part, const struct call *call)
{
    struct sender *sender = user;
    struct object_upload *item = array_find(&sender->uploads, &part, by_part);
    TRY(send_part(sender, item, part - item->first_part, call));
    if (atomic_fetch_sub(&item->parts_left, 1) != 1)
        return S3CKPT_OK;
    TRY(upload_complete(item->upload, call));
    upload_end(item->upload);
    item->upload = NULL;
    return S3CKPT_OK;
}

static size_t width(void *user)
{
    const struct sender *sender = user;
    const struct copy_route *route = sender->route;
    size_t wanted = MAX(engine_connections(route->engine, route->from, false),
                        engine_connections(route->engine, route->to, true));
    uint64_t buffers = route->engine->options->memory_budget / MAX(sender->largest_buffer, 1);
    return MAX(MIN(wanted, buffers), 1);
}

/* Stores refuse in too many ways to tell apart, so this tries one small part, and then aborts its upload. */
static s3ckpt_status try_server(const struct copy_route *route, const struct outgoing_object *object,
                                bool *works, const struct call *call)
{
    struct store *to = route->to;
    *works = false;
    if (!store_shares_server(to, route->from))
        return S3CKPT_OK;
    s3ckpt_error error;
    const struct call quiet = {call->cancel, call->traffic, &error};
    SCOPED(buffer_free) struct buffer id = {0};
    struct store_upload *upload;
    if (to->ops->upload_resume(to, object->key.text, "trial", true, &id, &upload, &quiet) == S3CKPT_OK) {
        struct store_range whole = {route->from, object->source.text, 0, MIN(object->size, STORE_MIN_PART)};
        *works = to->ops->upload_copy(upload, 1, &whole, &quiet) == S3CKPT_OK;
        to->ops->upload_end(upload);
        to->ops->abort_upload(to, object->key.text, id.data, BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL));
    }
    if (!*works)
        log_print(&route->engine->log, S3CKPT_LOG_INFO,
                  "the data goes through this machine, since the store did not copy it: %s", error.message);
    return cancel_check(call->cancel, call->error);
}

/* A store copies no range out of an object of under 5 MiB, and such a one is as quickly sent. */
static bool suits_server(const struct outgoing_object *object)
{
    return object->bulk && object->extents.count == 1 && object->size > STORE_MIN_PART;
}

static s3ckpt_status add_upload(struct sender *sender, const struct outgoing_object *object, bool on_server,
                                s3ckpt_error *error)
{
    const struct copy_route *route = sender->route;
    uint64_t asked = route->engine->options->part_size, usual = on_server ? SERVER_PART : STREAMED_PART;
    uint64_t part_size = MAX(asked ? asked : usual, object->size / STORE_MAX_PARTS + 1);
    size_t parts = MAX((object->size + part_size - 1) / part_size, 1);
    struct object_upload *item = &sender->uploads.items[sender->uploads.count++];
    *item = (struct object_upload){.object = object,
                                   .on_server = on_server,
                                   .part_size = part_size,
                                   .first_part = sender->parts,
                                   .part_count = parts,
                                   .upload = upload_new(route->to, object->key.text, part_size),
                                   .parts_left = parts};
    if (!item->upload)
        return fail_memory(error);
    sender->parts += parts;
    if (!on_server)
        sender->largest_buffer = MAX(sender->largest_buffer, MIN(part_size, object->size));
    /* A key stands for one content, so the label need only tell how that is cut up and sent. */
    if (on_server || (parts > 1 && store_is_remote(route->to))) {
        text_print(item->label, sizeof item->label, "%s%" PRIu64, on_server ? "copy" : "send", part_size);
        upload_set_label(item->upload, item->label);
    }
    if (on_server)
        upload_set_copied(item->upload);
    return S3CKPT_OK;
}

static s3ckpt_status run(struct sender *sender, const outgoing_list *objects, const struct folder *folder,
                         const struct call *call)
{
    const struct copy_route *route = sender->route;
    bool server_asked = false, server_copies = false;
    uint64_t present = 0;
    if (!array_reserve(&sender->uploads, objects->count))
        return fail_memory(call->error);
    FOR_EACH (const struct outgoing_object, object, *objects) {
        sender->total += object->size;
        if (!object->suspect &&
            folder_expect((void *)folder, object->key.text, object->size, NULL) == S3CKPT_OK) {
            present += object->size;
            continue;
        }
        if (suits_server(object) && !server_asked)
            TRY(try_server(route, object, &server_copies, call));
        server_asked |= suits_server(object);
        TRY(add_upload(sender, object, server_copies && suits_server(object), call->error));
    }
    count_bytes(sender, &route->copied->resumed_bytes, present);
    return workers_each_within(route->engine->network, width, sender->parts, send_and_complete, sender, call);
}

s3ckpt_status send_objects(const struct copy_route *route, const outgoing_list *objects,
                           const struct folder *folder, const struct call *call)
{
    struct sender sender = {.route = route, .lock = PTHREAD_MUTEX_INITIALIZER};
    s3ckpt_status status = run(&sender, objects, folder, call);
    FOR_EACH (struct object_upload, item, sender.uploads)
        upload_end(item->upload);
    free(sender.uploads.items);
    return status;
}
