/* What an index's frames hold: each input is read as a head, and as a block of records. */
#include "format/index.h"
#include "fuzz.h"

/* The size that the index is said to have is this much more than its head's. */
#define BLOCK_BYTES 100

static const uint64_t object_sizes[] = {1000, 3 * GIB};
static const struct index_summary summary = {
    .step = 7, .world_size = 2, .object_sizes = object_sizes, .object_count = COUNT_OF(object_sizes)};

static const struct index_base bases[] = {{"5steps",
                                           "0123456789abcdef0123456789abcdef-00000000-00000000",
                                           {1, 2},
                                           object_sizes,
                                           COUNT_OF(object_sizes)}};
static const struct index_summary incremental = {.object_sizes = object_sizes,
                                                 .object_count = COUNT_OF(object_sizes),
                                                 .features = FEATURE_BIT(FEATURE_INCREMENTAL),
                                                 .bases = bases,
                                                 .base_count = COUNT_OF(bases)};

static void seed_head(void)
{
    struct buffer head = {0};
    wire_put_signed(&head, summary.step);
    uint64_t numbers[] = {summary.world_size, 0, 2, object_sizes[0], object_sizes[1], 2};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        wire_put(&head, numbers[i]);
    for (int i = 0; i < 2; i++) {
        wire_put_string(&head, i ? "optimizer" : "model");
        wire_put_frame(&head, (struct frame){BLOCK_BYTES / 2, 1});
    }
    wire_put_string(&head, feature_name(FEATURE_PYTHON_TREES));
    fuzz_seed(head.data, head.size);
    wire_put_string(&head, feature_name(FEATURE_INCREMENTAL));
    wire_put(&head, COUNT_OF(bases));
    wire_put_string(&head, bases->name);
    wire_put_string(&head, bases->save);
    for (uint64_t number = 0; number < 3 + 2; number++)
        wire_put(&head, number);
    fuzz_seed(head.data, head.size);
    buffer_free(&head);
}

static void seed_block(bool with_differences)
{
    struct index_builder builder = {.incremental = with_differences};
    for (uint32_t codec = 0; codec < CODEC_COUNT; codec++) {
        uint32_t stored = codec == CODEC_RAW ? 16 : codec == CODEC_ZEROS ? 0 : 9;
        for (uint32_t i = 0; with_differences && i < codec / 2; i++)
            index_add_difference(&builder, &(struct layer){50, i, i, 4, 6});
        index_add_chunk(&builder, &(struct chunk){UINT64_C(100) * codec, codec % 2, stored, 16, 5, codec,
                                                  .base = codec / 3});
    }
    index_add_piece(&builder, 2, &(struct box){{2, 0}, {2, 8}});
    index_add_claim(&builder, 2, &(struct claim){1234, 56, TERMS_FAIL, 64, {.box = {{0, 0}, {4, 8}}}});
    index_add_chunk(&builder, &(struct chunk){0, 0, 8, 8, 5, CODEC_RAW, .base = 0});
    index_add_claim(&builder, 2, &(struct claim){1234, 0, TERMS_KEEP, 0, {.box = {{0, 0}, {1, 2}}}});
    struct form tensor = {S3CKPT_KIND_TENSOR, S3CKPT_F32, 2, {4, 8}}, blob = {.dtype = S3CKPT_U8, .ndim = 1};
    REQUIRE(index_add_record(&builder, "model/w", &tensor, 0, NULL) == S3CKPT_OK);
    REQUIRE(index_add_record(&builder, "rng", &blob, RECORD_PER_RANK, NULL) == S3CKPT_OK);
    fuzz_seed(builder.block.data, builder.block.size);
    index_builder_free(&builder);
}

void fuzz_seeds(void)
{
    seed_block(false);
    seed_block(true);
    seed_head();
}

static void read_head(const char *data, size_t size)
{
    s3ckpt_error error;
    struct buffer stored = {0};
    struct index_head head;
    struct frame frame = fuzz_pack(data, size, &stored);
    if (index_head_parse(stored.data, frame, frame.size + BLOCK_BYTES, &head, &error) == S3CKPT_OK) {
        for (size_t i = 0; i < head.blocks.count; i++) {
            const struct index_block *block = &head.blocks.items[i];
            REQUIRE(index_head_find(&head, block->first_name) == block);
            REQUIRE(block->offset + block->frame.size <= frame.size + BLOCK_BYTES);
        }
        FOR_EACH (const struct index_base, base, head.bases)
            REQUIRE(base->name[0] != '.' && !strchr(base->name, '/') && save_id_valid(base->save) &&
                    base->object_sizes[base->object_count - 1] <= INT64_MAX);
    }
    index_head_free(&head);
    buffer_free(&stored);
}

static void read_piece_as(const struct index_summary *about, const struct form *form, struct piece *piece)
{
    REQUIRE(form_holds(form, &piece->box));
    uint64_t bytes = 0;
    for (struct chunk chunk; index_next_chunk(piece, about, &chunk); bytes += chunk.raw_size) {
        REQUIRE(chunk.raw_size <= CHUNK_MAX && chunk.stored_size <= chunk.raw_size);
        uint64_t end;
        struct layer layer;
        for (size_t i = 0; chunk.codec != CODEC_ZEROS && chunk_layer(&chunk, i, &layer); i++)
            REQUIRE(layer.base <= about->base_count && checked_add(layer.offset, layer.stored_size, &end) &&
                    end <= object_sizes[layer.object]);
    }
    REQUIRE(piece->chunks.bad ||
            bytes == (uint64_t)box_elements(form->ndim, &piece->box) * s3ckpt_dtype_size(form->dtype));
}

static void read_piece(const struct form *form, struct piece *piece)
{
    struct piece again = *piece;
    read_piece_as(&summary, form, piece);
    read_piece_as(&incremental, form, &again);
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    (void)text;
    read_head(data, size);
    struct wire block = wire_over(data, size);
    for (struct record record; index_next_record(&block, &record);) {
        REQUIRE(form_valid(&record.form));
        for (struct claim claim; index_next_claim(&record, &claim);)
            if (wire_more(&claim.copy.chunks))
                read_piece(&record.form, &claim.copy);
        for (struct piece piece; index_next_piece(&record, &piece);)
            read_piece(&record.form, &piece);
    }
}
