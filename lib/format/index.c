#include "format/index.h"

#include <stdlib.h>
#include <string.h>

#include "format/limits.h"

#define BLOCK_TARGET (32 * KIB)

static void move_bytes(struct buffer *to, struct buffer *from)
{
    wire_put_bytes(to, from->data, from->size);
    to->failed |= from->failed;
    buffer_truncate(from, 0);
}

void index_add_difference(struct index_builder *builder, const struct layer *difference)
{
    struct buffer *out = &builder->differences;
    wire_put(out, difference->base);
    wire_put(out, difference->object);
    wire_put(out, difference->offset);
    wire_put(out, difference->stored_size);
    wire_put(out, difference->crc32c_before);
}

void index_add_chunk(struct index_builder *builder, const struct chunk *chunk)
{
    struct buffer *out = &builder->chunks;
    wire_put(out, chunk->codec);
    wire_put(out, chunk->object);
    wire_put_signed(out, (int64_t)(chunk->offset - builder->chunk_end));
    wire_put(out, chunk->stored_size);
    wire_put(out, chunk->raw_size);
    wire_put(out, chunk->crc32c);
    builder->chunk_end = chunk->offset + chunk->stored_size;
    if (!builder->incremental)
        return;
    wire_put(out, chunk->base);
    wire_put_bytes(out, chunk->digest.bytes, sizeof chunk->digest.bytes);
    move_bytes(out, &builder->differences);
}

static void put_piece(struct index_builder *builder, struct buffer *out, int ndim, const struct box *box)
{
    for (int d = 0; d < ndim; d++) {
        wire_put(out, (uint64_t)box->offset[d]);
        wire_put(out, (uint64_t)box->extent[d]);
    }
    move_bytes(out, &builder->chunks);
    builder->chunk_end = 0;
}

void index_add_piece(struct index_builder *builder, int ndim, const struct box *box)
{
    put_piece(builder, &builder->pieces, ndim, box);
}

void index_add_claim(struct index_builder *builder, int ndim, const struct claim *claim)
{
    wire_put(&builder->claims, claim->digest);
    wire_put(&builder->claims, claim->samples);
    wire_put(&builder->claims, claim->terms);
    wire_put(&builder->claims, claim->stored_bytes);
    put_piece(builder, &builder->claims, ndim, &claim->copy.box);
}

static s3ckpt_status close_block(struct index_builder *builder, s3ckpt_error *error)
{
    struct frame frame;
    TRY(frame_pack(&builder->block, &builder->blocks, &frame, error));
    wire_put_string(&builder->directory, builder->block.data); /* A block starts with its first name. */
    wire_put_frame(&builder->directory, frame);
    builder->block_count++;
    buffer_truncate(&builder->block, 0);
    return S3CKPT_OK;
}

s3ckpt_status index_add_record(struct index_builder *builder, const char *name, const struct form *form,
                               unsigned flags, s3ckpt_error *error)
{
    wire_put_string(&builder->block, name);
    wire_put_form(&builder->block, form);
    wire_put(&builder->block, flags);
    move_bytes(&builder->block, &builder->claims);
    move_bytes(&builder->block, &builder->pieces);
    if (builder->block.failed)
        return fail_memory(error);
    return builder->block.size >= BLOCK_TARGET ? close_block(builder, error) : S3CKPT_OK;
}

static void put_sizes(struct buffer *out, const uint64_t *sizes, size_t count)
{
    wire_put(out, count);
    for (size_t i = 0; i < count; i++)
        wire_put(out, sizes[i]);
}

static void put_bases(struct buffer *out, const struct index_summary *summary)
{
    wire_put(out, summary->base_count);
    for (size_t i = 0; i < summary->base_count; i++) {
        const struct index_base *base = &summary->bases[i];
        wire_put_string(out, base->name);
        wire_put_string(out, base->save);
        wire_put(out, base->writer.rank);
        wire_put(out, base->writer.nonce);
        put_sizes(out, base->object_sizes, base->object_count);
    }
}

s3ckpt_status index_finish(struct index_builder *builder, const struct index_summary *summary,
                           struct buffer *out, struct frame *head, s3ckpt_error *error)
{
    if (builder->block.size)
        TRY(close_block(builder, error));
    SCOPED(buffer_free) struct buffer content = {.failed = builder->directory.failed};
    wire_put_signed(&content, summary->step);
    wire_put(&content, summary->world_size);
    wire_put(&content, summary->upload_micros);
    put_sizes(&content, summary->object_sizes, summary->object_count);
    wire_put(&content, builder->block_count);
    buffer_append(&content, builder->directory.data, builder->directory.size);
    for (enum feature feature = 0; feature < FEATURE_COUNT; feature++) {
        if (!(summary->features & FEATURE_BIT(feature)))
            continue;
        wire_put_string(&content, feature_name(feature));
        if (feature == FEATURE_INCREMENTAL)
            put_bases(&content, summary);
    }
    buffer_truncate(out, 0);
    TRY(frame_pack(&content, out, head, error));
    buffer_append(out, builder->blocks.data, builder->blocks.size);
    return out->failed ? fail_memory(error) : S3CKPT_OK;
}

void index_builder_free(struct index_builder *builder)
{
    struct buffer *buffers[] = {&builder->directory, &builder->blocks, &builder->block,      &builder->claims,
                                &builder->pieces,    &builder->chunks, &builder->differences};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffer_free(buffers[i]);
}

/* A base's name and save become part of keys, so they must be ones that a writer could have made. */
static s3ckpt_status parse_bases(struct wire *in, struct index_head *head, s3ckpt_error *error)
{
    for (size_t left = wire_get_count(in, LIMIT_BASES); left && !in->bad; left--) {
        struct index_base base = {.name = wire_get_string(in)};
        base.save = wire_get_string(in);
        base.writer.rank = (uint32_t)wire_get(in, LIMIT_RANKS - 1);
        base.writer.nonce = (uint32_t)wire_get(in, UINT32_MAX);
        base.object_count = wire_get_count(in, LIMIT_OBJECTS);
        for (size_t i = 0; i < base.object_count; i++)
            if (!array_push(&head->base_object_sizes, wire_get(in, LIMIT_ENTRY_BYTES)))
                return fail_memory(error);
        if (in->bad || !base.object_count || name_check(base.name, NULL) || !save_id_valid(base.save))
            return fail_malformed(error);
        if (!array_push(&head->bases, base))
            return fail_memory(error);
    }
    const uint64_t *sizes = head->base_object_sizes.items;
    FOR_EACH (struct index_base, base, head->bases) {
        base->object_sizes = sizes;
        sizes += base->object_count;
    }
    head->summary.bases = head->bases.items;
    head->summary.base_count = head->bases.count;
    return S3CKPT_OK;
}

s3ckpt_status index_head_parse(const void *stored, struct frame frame, uint64_t index_size,
                               struct index_head *head, s3ckpt_error *error)
{
    *head = (struct index_head){0};
    TRY(frame_unpack(stored, frame, &head->content, error));
    struct wire in = wire_over(head->content.data, head->content.size);
    head->summary.step = wire_get_signed(&in);
    head->summary.world_size = (uint32_t)wire_get(&in, LIMIT_RANKS);
    head->summary.upload_micros = wire_get(&in, UINT64_MAX);
    for (size_t left = wire_get_count(&in, LIMIT_OBJECTS); left && !in.bad; left--)
        if (!array_push(&head->object_sizes, wire_get(&in, LIMIT_ENTRY_BYTES)))
            return fail_memory(error);
    head->summary.object_sizes = head->object_sizes.items;
    head->summary.object_count = head->object_sizes.count;

    uint64_t offset = frame.size;
    const char *previous = NULL;
    for (size_t left = wire_get_count(&in, LIMIT_ENTRIES); left && !in.bad; left--) {
        struct index_block block = {.first_name = wire_get_string(&in), .offset = offset};
        block.frame = wire_get_frame(&in);
        if (previous && strcmp(previous, block.first_name) >= 0)
            wire_refuse(&in);
        if (!array_push(&head->blocks, block))
            return fail_memory(error);
        previous = block.first_name;
        offset += block.frame.size;
    }
    while (wire_more(&in)) {
        const char *feature = wire_get_string(&in);
        unsigned before = head->summary.features;
        if (!in.bad)
            TRY(features_add(&head->summary.features, feature, error));
        if ((head->summary.features ^ before) == FEATURE_BIT(FEATURE_INCREMENTAL))
            TRY(parse_bases(&in, head, error));
    }
    return in.bad || offset != index_size ? fail_malformed(error) : S3CKPT_OK;
}

void index_head_free(struct index_head *head)
{
    free(head->blocks.items);
    free(head->object_sizes.items);
    free(head->base_object_sizes.items);
    free(head->bases.items);
    buffer_free(&head->content);
    *head = (struct index_head){0};
}

const struct index_block *index_head_find(const struct index_head *head, const char *name)
{
    size_t low = 0, high = head->blocks.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(head->blocks.items[middle].first_name, name) <= 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low ? &head->blocks.items[low - 1] : NULL;
}

bool index_next_record(struct wire *block, struct record *record)
{
    if (!wire_more(block))
        return false;
    record->name = wire_get_string(block);
    wire_get_form(block, &record->form);
    record->flags = (unsigned)wire_get_known(block, RECORD_PER_RANK | RECORD_LOOSE, "an unknown flag");
    record->claims = wire_get_bytes(block);
    record->pieces = wire_get_bytes(block);
    return !block->bad;
}

static bool get_piece(struct wire *in, const struct form *form, struct piece *piece)
{
    *piece = (struct piece){.item_size = s3ckpt_dtype_size(form->dtype)};
    for (int d = 0; d < form->ndim; d++) {
        piece->box.offset[d] = (int64_t)wire_get(in, INT64_MAX);
        piece->box.extent[d] = (int64_t)wire_get(in, INT64_MAX);
    }
    piece->chunks = wire_get_bytes(in);
    if (!form_holds(form, &piece->box))
        wire_refuse(in);
    if (in->bad)
        return false;
    piece->bytes_left = (uint64_t)box_elements(form->ndim, &piece->box) * piece->item_size;
    return true;
}

bool index_next_claim(struct record *record, struct claim *claim)
{
    struct wire *in = &record->claims;
    if (!wire_more(in))
        return false;
    *claim = (struct claim){.digest = wire_get(in, UINT64_MAX)};
    claim->samples = wire_get(in, UINT64_MAX);
    claim->terms = (enum terms)wire_get_known(in, TERMS_MUST_MATCH, "an unknown flag");
    if (claim->terms < TERMS_KEEP)
        return !in->bad;
    claim->stored_bytes = wire_get(in, LIMIT_ENTRY_BYTES);
    return get_piece(in, &record->form, &claim->copy);
}

bool index_next_piece(struct record *record, struct piece *piece)
{
    return wire_more(&record->pieces) && get_piece(&record->pieces, &record->form, piece);
}

bool index_next_difference(struct wire *differences, struct layer *difference)
{
    if (!wire_more(differences))
        return false;
    difference->base = (uint32_t)wire_get(differences, LIMIT_BASES);
    difference->object = (uint32_t)wire_get(differences, LIMIT_OBJECTS);
    difference->offset = wire_get(differences, LIMIT_ENTRY_BYTES);
    difference->stored_size = (uint32_t)wire_get(differences, CHUNK_MAX);
    difference->crc32c_before = (uint32_t)wire_get(differences, UINT32_MAX);
    return !differences->bad;
}

bool chunk_layer(const struct chunk *chunk, size_t number, struct layer *layer)
{
    struct wire differences = chunk->differences;
    *layer = (struct layer){chunk->offset, chunk->base, chunk->object, chunk->stored_size, 0};
    while (number && index_next_difference(&differences, layer))
        number--;
    return !number;
}

static bool layer_fits(const struct layer *layer, const struct index_summary *summary)
{
    if (!layer->stored_size || layer->base > summary->base_count)
        return false;
    const struct index_base *base = layer->base ? &summary->bases[layer->base - 1] : NULL;
    if (layer->object >= (base ? base->object_count : summary->object_count))
        return false;
    uint64_t size = (base ? base->object_sizes : summary->object_sizes)[layer->object];
    return layer->offset <= size && layer->stored_size <= size - layer->offset;
}

static bool chunk_fits(const struct chunk *chunk, const struct index_summary *summary)
{
    if (chunk->codec == CODEC_ZEROS)
        return !chunk->stored_size && !chunk->base && !wire_more(&chunk->differences);
    if (chunk->codec == CODEC_RAW ? chunk->stored_size != chunk->raw_size
                                  : chunk->stored_size >= chunk->raw_size)
        return false;
    struct wire differences = chunk->differences;
    struct layer layer;
    chunk_layer(chunk, 0, &layer);
    for (size_t count = 0; count <= LIMIT_BASES && layer_fits(&layer, summary); count++)
        if (!index_next_difference(&differences, &layer))
            return !differences.bad;
    return false;
}

static void get_incremental_fields(struct wire *in, struct chunk *chunk)
{
    chunk->base = (uint32_t)wire_get(in, LIMIT_BASES);
    struct wire digest = wire_get_bytes(in);
    if (digest.end - digest.at == sizeof chunk->digest.bytes)
        memcpy(chunk->digest.bytes, digest.at, sizeof chunk->digest.bytes);
    else
        wire_refuse(in);
    chunk->differences = wire_get_bytes(in);
}

bool index_next_chunk(struct piece *piece, const struct index_summary *summary, struct chunk *chunk)
{
    struct wire *in = &piece->chunks;
    if (!wire_more(in) && !piece->bytes_left)
        return false;
    *chunk = (struct chunk){.codec = (enum codec)wire_get_known(in, CODEC_COUNT - 1, "an unknown codec")};
    chunk->object = (uint32_t)wire_get(in, LIMIT_OBJECTS);
    chunk->offset = piece->chunk_end + (uint64_t)wire_get_signed(in);
    chunk->stored_size = (uint32_t)wire_get(in, CHUNK_MAX);
    chunk->raw_size = (uint32_t)wire_get(in, MIN(CHUNK_MAX, piece->bytes_left));
    chunk->crc32c = (uint32_t)wire_get(in, UINT32_MAX);
    if (summary->features & FEATURE_BIT(FEATURE_INCREMENTAL))
        get_incremental_fields(in, chunk);
    if (!chunk->raw_size || chunk->raw_size % piece->item_size || !chunk_fits(chunk, summary))
        wire_refuse(in);
    piece->bytes_left -= chunk->raw_size;
    piece->chunk_end = chunk->offset + chunk->stored_size;
    return !in->bad;
}
