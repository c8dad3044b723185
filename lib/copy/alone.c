/*
 * This file plans a copy of an incremental checkpoint that needs no other. Each object that a writer's chunks
 * use, of its own save or of a base, gives one new object with just the ranges in use. No chunk is decoded,
 * so every size is known beforehand, and only the indexes, the catalog and the manifest are written anew.
 */
#include <string.h>

#include "copy/plan.h"
#include "format/limits.h"

/* Unused bytes are copied too where that saves a request. */
#define BRIDGED_GAP (64 * KIB)

/* A move takes a range of the source to its place among the copy's objects. */
struct move {
    uint32_t base, object;
    struct extent from;
    uint32_t new_object;
    uint64_t new_offset;
};

struct repacking {
    s3ckpt_checkpoint *checkpoint;
    struct commit_id id;
    struct catalog catalog; /* It borrows the layouts and names of the source's. */
    struct repacker *writers;
    pthread_mutex_t lock; /* It guards the stored bytes of the catalog's entries. */
};

/* A repacker walks one writer's index twice: to find its moves, and then with the builder to rewrite it. */
struct repacker {
    struct repacking *whole;
    struct loaded_index index;
    ARRAY(struct move) moves;
    struct index_builder builder;
    bool building, short_of_memory;
    uint64_t borrowed_bytes; /* So many of the chunks walked so far lay in bases. */
    outgoing_list objects;   /* The data objects come in order, and the index last. */
};

static int by_place(const void *left, const void *right)
{
    const struct move *a = left, *b = right;
    int order = a->base != b->base ? COMPARE(a->base, b->base) : COMPARE(a->object, b->object);
    return order ? order : COMPARE(a->from.offset, b->from.offset);
}

static int by_cover(const void *wanted, const void *candidate)
{
    const struct move *a = wanted, *b = candidate;
    bool inside = a->base == b->base && a->object == b->object && a->from.offset >= b->from.offset &&
                  a->from.offset - b->from.offset < b->from.size;
    return inside ? 0 : by_place(a, b);
}

static void move_layer(struct repacker *repacker, struct layer *layer)
{
    struct move wanted = {
        .base = layer->base, .object = layer->object, .from = {layer->offset, layer->stored_size}};
    if (!repacker->building) {
        repacker->short_of_memory |= !array_push(&repacker->moves, wanted);
        return;
    }
    const struct move *move = array_find(&repacker->moves, &wanted, by_cover);
    repacker->borrowed_bytes += layer->base ? layer->stored_size : 0;
    layer->base = 0;
    layer->object = move->new_object;
    layer->offset += move->new_offset - move->from.offset;
}

static bool walk_chunks(struct repacker *repacker, struct piece *piece)
{
    for (struct chunk chunk; index_next_chunk(piece, &repacker->index.head.summary, &chunk);) {
        struct layer bottom;
        chunk_layer(&chunk, 0, &bottom);
        if (bottom.stored_size)
            move_layer(repacker, &bottom);
        for (struct layer difference; index_next_difference(&chunk.differences, &difference);) {
            move_layer(repacker, &difference);
            if (repacker->building)
                index_add_difference(&repacker->builder, &difference);
        }
        chunk.base = bottom.base;
        chunk.object = bottom.object;
        chunk.offset = bottom.offset;
        if (repacker->building)
            index_add_chunk(&repacker->builder, &chunk);
    }
    return !piece->chunks.bad;
}

static s3ckpt_status walk_record(struct repacker *repacker, size_t writer, struct record record,
                                 s3ckpt_error *error)
{
    struct repacking *whole = repacker->whole;
    struct catalog_entry *entry = (struct catalog_entry *)catalog_find(&whole->catalog, record.name);
    for (struct claim claim; index_next_claim(&record, &claim);) {
        if (wire_more(&claim.copy.chunks) && !walk_chunks(repacker, &claim.copy))
            return checkpoint_check_index(whole->checkpoint, writer, record.name, &claim.copy.chunks, error);
        if (repacker->building)
            index_add_claim(&repacker->builder, record.form.ndim, &claim);
    }
    /* An entry's stored bytes include the ranks' own copies only if those differ. */
    if (!entry || entry->difference != DIFFERENCE_KEPT)
        repacker->borrowed_bytes = 0;
    for (struct piece piece; index_next_piece(&record, &piece);) {
        if (!walk_chunks(repacker, &piece))
            return checkpoint_check_index(whole->checkpoint, writer, record.name, &piece.chunks, error);
        if (repacker->building)
            index_add_piece(&repacker->builder, record.form.ndim, &piece.box);
    }
    TRY(checkpoint_check_index(whole->checkpoint, writer, record.name, &record.claims, error));
    TRY(checkpoint_check_index(whole->checkpoint, writer, record.name, &record.pieces, error));
    if (!repacker->building)
        return repacker->short_of_memory ? fail_memory(error) : S3CKPT_OK;
    pthread_mutex_lock(&whole->lock);
    if (entry)
        entry->stored_bytes += repacker->borrowed_bytes;
    pthread_mutex_unlock(&whole->lock);
    repacker->borrowed_bytes = 0;
    return index_add_record(&repacker->builder, record.name, &record.form, record.flags, error);
}

static s3ckpt_status walk_index(struct repacker *repacker, size_t writer, s3ckpt_error *error)
{
    const struct loaded_index *index = &repacker->index;
    for (size_t i = 0; i < index->head.blocks.count; i++) {
        struct wire block = wire_over(index->blocks[i].content.data, index->blocks[i].content.size);
        for (struct record record; index_next_record(&block, &record);)
            TRY(walk_record(repacker, writer, record, error));
    }
    return S3CKPT_OK;
}

static bool of_one_object(const struct move *a, const struct move *b)
{
    return a->base == b->base && a->object == b->object;
}

static void join_moves(struct repacker *repacker)
{
    size_t count = 0;
    array_sort(&repacker->moves, by_place);
    FOR_EACH (const struct move, move, repacker->moves) {
        struct move *last = count ? &repacker->moves.items[count - 1] : NULL;
        if (last && of_one_object(last, move) &&
            move->from.offset <= last->from.offset + last->from.size + BRIDGED_GAP)
            last->from.size = MAX(last->from.size, move->from.offset + move->from.size - last->from.offset);
        else
            repacker->moves.items[count++] = *move;
    }
    repacker->moves.count = count;
}

static s3ckpt_status pack_moves(struct repacker *repacker, struct writer_id id, s3ckpt_error *error)
{
    const s3ckpt_checkpoint *checkpoint = repacker->whole->checkpoint;
    const struct index_base own = {
        .name = checkpoint->name, .save = checkpoint->manifest.id.save, .writer = id};
    outgoing_list *objects = &repacker->objects;
    FOR_EACH (struct move, move, repacker->moves) {
        if (!objects->count || !of_one_object(move - 1, move)) {
            const struct index_base *base =
                move->base ? &repacker->index.head.bases.items[move->base - 1] : &own;
            struct outgoing_object object = {
                .key = key_data(checkpoint->name, repacker->whole->id.save, id, (uint32_t)objects->count),
                .bulk = true,
                .source = key_data(base->name, base->save, base->writer, move->object)};
            if (objects->count == LIMIT_OBJECTS)
                return fail(error, S3CKPT_INVALID, "%s uses too many objects to stand alone",
                            checkpoint->name);
            if (!array_push(objects, object))
                return fail_memory(error);
        }
        struct outgoing_object *object = &objects->items[objects->count - 1];
        move->new_object = (uint32_t)objects->count - 1;
        move->new_offset = object->size;
        object->size += move->from.size;
        if (!array_push(&object->extents, move->from))
            return fail_memory(error);
    }
    return S3CKPT_OK;
}

static s3ckpt_status finish_index(struct repacker *repacker, struct catalog_writer *listed,
                                  s3ckpt_error *error)
{
    outgoing_list *objects = &repacker->objects;
    struct index_summary summary = repacker->index.head.summary;
    SCOPED(array_free) uint64_t *sizes = allocate(objects->count, sizeof *sizes);
    struct key key = key_index(repacker->whole->checkpoint->name, repacker->whole->id.save, listed->id);
    if (!sizes || !array_push(objects, (struct outgoing_object){.key = key}))
        return fail_memory(error);
    summary.base_count = 0;
    summary.object_sizes = sizes;
    summary.object_count = listed->object_count = objects->count - 1;
    for (size_t i = 0; i < summary.object_count; i++)
        sizes[i] = objects->items[i].size;
    struct outgoing_object *index = &objects->items[objects->count - 1];
    TRY(index_finish(&repacker->builder, &summary, &index->content, &listed->head, error));
    index->size = listed->index_size = index->content.size;
    return S3CKPT_OK;
}

static s3ckpt_status repack(struct repacker *repacker, size_t writer, const struct call *call)
{
    struct catalog_writer *listed = &repacker->whole->catalog.writers.items[writer];
    struct index_source source = checkpoint_index_source(repacker->whole->checkpoint, writer);
    TRY(index_load(&repacker->index, &source, true, call));
    TRY(walk_index(repacker, writer, call->error));
    join_moves(repacker);
    TRY(pack_moves(repacker, listed->id, call->error));
    repacker->building = true;
    repacker->builder.incremental = repacker->index.head.summary.features & FEATURE_BIT(FEATURE_INCREMENTAL);
    TRY(walk_index(repacker, writer, call->error));
    return finish_index(repacker, listed, call->error);
}

static s3ckpt_status repack_writer(void *user, size_t writer, const struct call *call)
{
    struct repacking *whole = user;
    struct repacker *repacker = &whole->writers[writer];
    repacker->whole = whole;
    s3ckpt_status status = repack(repacker, writer, call);
    index_unload(&repacker->index);
    index_builder_free(&repacker->builder);
    free(repacker->moves.items);
    return status;
}

static s3ckpt_status take_objects(struct repacking *whole, struct copy_plan *plan, uint64_t *stored_bytes,
                                  s3ckpt_error *error)
{
    struct catalog *catalog = &whole->catalog;
    for (size_t writer = 0; writer < catalog->writers.count; writer++) {
        outgoing_list *objects = &whole->writers[writer].objects;
        catalog->writers.items[writer].first_object = catalog->object_sizes.count;
        if (!array_reserve(&plan->objects, objects->count) ||
            !array_reserve(&catalog->object_sizes, objects->count))
            return fail_memory(error);
        FOR_EACH (const struct outgoing_object, object, *objects) {
            plan->objects.items[plan->objects.count++] = *object;
            if (object->bulk)
                *stored_bytes += catalog->object_sizes.items[catalog->object_sizes.count++] = object->size;
        }
        objects->count = 0;
    }
    return S3CKPT_OK;
}

static s3ckpt_status make_plan(struct repacking *whole, struct copy_plan *plan, const struct call *call)
{
    const s3ckpt_checkpoint *checkpoint = whole->checkpoint;
    const struct catalog *source = &checkpoint->catalog;
    struct catalog *catalog = &whole->catalog;
    if (!array_reserve(&catalog->writers, source->writers.count) ||
        !array_reserve(&catalog->entries, source->entries.count))
        return fail_memory(call->error);
    FOR_EACH (const struct catalog_writer, writer, source->writers)
        catalog->writers.items[catalog->writers.count++] = *writer;
    FOR_EACH (const struct catalog_entry, entry, source->entries)
        catalog->entries.items[catalog->entries.count++] = *entry;
    TRY(workers_each(checkpoint->engine->network, source->writers.count, repack_writer, whole, call));

    struct manifest manifest = checkpoint->manifest;
    manifest.id = plan->id = whole->id;
    manifest.needs.count = manifest.stored_bytes = 0;
    TRY(take_objects(whole, plan, &manifest.stored_bytes, call->error));
    struct key key = key_catalog(checkpoint->name, whole->id.save, manifest.catalog_nonce);
    if (!array_push(&plan->objects, (struct outgoing_object){.key = key}))
        return fail_memory(call->error);
    struct outgoing_object *object = &plan->objects.items[plan->objects.count - 1];
    TRY(catalog_write(catalog, &object->content, &manifest.catalog, call->error));
    object->size = object->content.size;
    return manifest_write(&manifest, &plan->manifest, call->error);
}

/* Only the last part of the save id changes, so it keeps its order among those of other saves. */
struct commit_id copy_id_alone(const s3ckpt_checkpoint *checkpoint)
{
    struct commit_id id = checkpoint->manifest.id, other;
    save_id_make("", 0, id.save, checkpoint->name, other.save);
    const char *place = strrchr(other.save, '-');
    memcpy(strrchr(id.save, '-'), place, strlen(place) + 1);
    return id;
}

s3ckpt_status copy_plan_alone(struct copy_plan *plan, s3ckpt_checkpoint *checkpoint, const struct call *call)
{
    size_t writers = checkpoint->catalog.writers.count;
    struct repacking whole = {.checkpoint = checkpoint,
                              .id = copy_id_alone(checkpoint),
                              .writers = allocate(writers, sizeof *whole.writers),
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    if (!whole.writers)
        return fail_memory(call->error);
    whole.catalog.layouts = checkpoint->catalog.layouts;
    s3ckpt_status status = make_plan(&whole, plan, call);
    for (size_t i = 0; i < writers; i++)
        outgoing_free(&whole.writers[i].objects);
    free(whole.writers);
    whole.catalog.layouts.items = NULL;
    catalog_free(&whole.catalog);
    return status;
}
