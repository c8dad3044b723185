#include "format/catalog.h"

#include <stdlib.h>
#include <string.h>

#include "format/limits.h"

s3ckpt_status catalog_write(const struct catalog *catalog, struct buffer *out, struct frame *frame,
                            s3ckpt_error *error)
{
    SCOPED(buffer_free) struct buffer content = {0};
    wire_put(&content, catalog->writers.count);
    FOR_EACH (const struct catalog_writer, writer, catalog->writers) {
        wire_put(&content, writer->id.rank);
        wire_put(&content, writer->id.nonce);
        wire_put(&content, writer->index_size);
        wire_put_frame(&content, writer->head);
        wire_put(&content, writer->object_count);
        for (size_t j = 0; j < writer->object_count; j++)
            wire_put(&content, catalog->object_sizes.items[writer->first_object + j]);
    }
    wire_put(&content, catalog->layouts.count);
    FOR_EACH (const struct catalog_layout, layout, catalog->layouts) {
        wire_put(&content, layout->box_count);
        wire_put_bytes(&content, layout->boxes.at, (size_t)(layout->boxes.end - layout->boxes.at));
    }
    wire_put(&content, catalog->entries.count);
    FOR_EACH (const struct catalog_entry, entry, catalog->entries) {
        wire_put_string(&content, entry->name);
        wire_put_form(&content, &entry->form);
        wire_put(&content, entry->per_rank);
        wire_put(&content, entry->stored_bytes);
        wire_put(&content, entry->layout);
    }
    for (size_t i = 0; i < catalog->entries.count; i++)
        wire_put(&content, catalog->entries.items[i].difference);
    buffer_truncate(out, 0);
    return frame_pack(&content, out, frame, error);
}

/* The next three functions return false if memory runs out. */

static bool parse_writers(struct wire *in, struct catalog *catalog)
{
    for (size_t left = wire_get_count(in, LIMIT_RANKS + 1); left && !in->bad; left--) {
        struct catalog_writer writer = {.first_object = catalog->object_sizes.count};
        writer.id.rank = (uint32_t)wire_get(in, LIMIT_RANKS - 1);
        writer.id.nonce = (uint32_t)wire_get(in, UINT32_MAX);
        writer.index_size = wire_get(in, LIMIT_FRAME);
        writer.head = wire_get_frame(in);
        writer.object_count = wire_get_count(in, LIMIT_OBJECTS);
        if (writer.head.size > writer.index_size || (left > 1 && writer.id.rank != catalog->writers.count))
            wire_refuse(in);
        for (size_t i = 0; i < writer.object_count && !in->bad; i++)
            if (!array_push(&catalog->object_sizes, wire_get(in, LIMIT_ENTRY_BYTES)))
                return false;
        if (!array_push(&catalog->writers, writer))
            return false;
    }
    return true;
}

static bool parse_layouts(struct wire *in, struct catalog *catalog)
{
    for (size_t left = wire_get_count(in, LIMIT_ENTRIES); left && !in->bad; left--) {
        struct catalog_layout layout = {.box_count = wire_get(in, LIMIT_FRAME)};
        layout.boxes = wire_get_bytes(in);
        if (!array_push(&catalog->layouts, layout))
            return false;
    }
    return true;
}

static bool parse_entries(struct wire *in, struct catalog *catalog)
{
    const char *previous = NULL;
    for (size_t left = wire_get_count(in, LIMIT_ENTRIES); left && !in->bad; left--) {
        struct catalog_entry entry = {.name = wire_get_string(in)};
        wire_get_form(in, &entry.form);
        entry.per_rank = wire_get_known(in, 1, "an unknown flag");
        entry.stored_bytes = wire_get(in, INT64_MAX);
        entry.layout = wire_get(in, LIMIT_ENTRIES);
        if (entry.layout >= catalog->layouts.count || (previous && strcmp(previous, entry.name) >= 0))
            wire_refuse(in);
        if (!array_push(&catalog->entries, entry))
            return false;
        previous = entry.name;
    }
    return true;
}

/* A catalog from the first release ends before this field. */
static void parse_differences(struct wire *in, struct catalog *catalog)
{
    if (!wire_more(in))
        return;
    FOR_EACH (struct catalog_entry, entry, catalog->entries) {
        entry->difference = (enum difference)wire_get_known(in, DIFFERENCE_DROPPED, "an unknown flag");
        if (entry->per_rank && entry->difference)
            wire_refuse(in);
    }
}

s3ckpt_status catalog_parse(const void *stored, struct frame frame, struct catalog *catalog,
                            s3ckpt_error *error)
{
    *catalog = (struct catalog){0};
    TRY(frame_unpack(stored, frame, &catalog->content, error));
    struct wire in = wire_over(catalog->content.data, catalog->content.size);
    if (!parse_writers(&in, catalog) || !parse_layouts(&in, catalog) || !parse_entries(&in, catalog))
        return fail_memory(error);
    parse_differences(&in, catalog);
    return wire_verdict(&in, error);
}

void catalog_free(struct catalog *catalog)
{
    free(catalog->writers.items);
    free(catalog->object_sizes.items);
    free(catalog->layouts.items);
    free(catalog->entries.items);
    buffer_free(&catalog->content);
    *catalog = (struct catalog){0};
}

static int compare_name(const void *name, const void *entry)
{
    return strcmp(name, ((const struct catalog_entry *)entry)->name);
}

const struct catalog_entry *catalog_find(const struct catalog *catalog, const char *name)
{
    return array_find(&catalog->entries, name, compare_name);
}

struct layout_cursor catalog_boxes(const struct catalog *catalog, const struct catalog_entry *entry)
{
    return layout_begin(catalog->layouts.items[entry->layout].boxes, entry->per_rank ? NULL : &entry->form,
                        catalog->writers.count);
}

s3ckpt_status catalog_objects(const struct catalog *catalog, const struct manifest *manifest,
                              const char *name, object_visitor *visit, void *user, s3ckpt_error *error)
{
    const char *save = manifest->id.save;
    TRY(visit(user, key_catalog(name, save, manifest->catalog_nonce).text, manifest->catalog.size, error));
    FOR_EACH (const struct catalog_writer, writer, catalog->writers) {
        TRY(visit(user, key_index(name, save, writer->id).text, writer->index_size, error));
        for (uint32_t j = 0; j < writer->object_count; j++)
            TRY(visit(user, key_data(name, save, writer->id, j).text,
                      catalog->object_sizes.items[writer->first_object + j], error));
    }
    return S3CKPT_OK;
}
