/* What a catalog's frame holds, with its layouts; and the same bytes as a frame with a good checksum. */
#include <zstd.h>

#include "codec/crc32c.h"
#include "format/catalog.h"
#include "format/limits.h"
#include "fuzz.h"

void fuzz_seeds(void)
{
    struct buffer grid = {0}, ranks = {0}, stored = {0};
    struct placed last_box = {0}, last_rank = {0};
    for (int64_t i = 0; i < 4; i++)
        layout_put(&grid, 2, &last_box, &(struct placed){i % 2, {{i / 2 * 3, i % 2 * 5}, {3, 5}}});
    for (int64_t i = 0; i < 2; i++)
        layout_put(&ranks, 0, &last_rank, &(struct placed){.writer = i});
    struct catalog_writer writers[] = {
        {.id = {0, 7}, .index_size = 90, .head = {30, 1}, .object_count = 2},
        {.id = {1, 8}, .index_size = 80, .head = {20, 2}, .first_object = 2, .object_count = 1}};
    struct catalog_layout layouts[] = {{wire_over(grid.data, grid.size), 4},
                                       {wire_over(ranks.data, ranks.size), 2}};
    struct catalog_entry entries[] = {
        {.name = "model/w",
         .form = {S3CKPT_KIND_TENSOR, S3CKPT_BF16, 2, {6, 10}},
         .stored_bytes = 120,
         .difference = DIFFERENCE_KEPT},
        {.name = "rng", .form = {S3CKPT_KIND_BLOB, S3CKPT_U8, 1, {16}}, .per_rank = true, .layout = 1}};
    struct catalog catalog = {.writers = {writers, 2, 2},
                              .object_sizes = {(uint64_t[]){100, 1 << 30, 20}, 3, 3},
                              .layouts = {layouts, 2, 2},
                              .entries = {entries, 2, 2}};
    struct frame frame;
    REQUIRE(catalog_write(&catalog, &stored, &frame, NULL) == S3CKPT_OK);
    fuzz_seed_frame(stored.data, frame);
    fuzz_seed(stored.data, stored.size);
    buffer_free(&grid);
    buffer_free(&ranks);
    buffer_free(&stored);
}

/* The slow and plain way. */
static size_t boxes_holding(struct layout_cursor boxes, const int64_t *point)
{
    size_t count = 0;
    struct box element, common;
    for (int d = 0; d < boxes.form.ndim; d++)
        element.offset[d] = point[d], element.extent[d] = 1;
    while (layout_next(&boxes))
        count += box_intersect(boxes.form.ndim, &boxes.at.box, &element, &common);
    return count;
}

static void check_entry(const struct catalog *catalog, const struct catalog_entry *entry)
{
    REQUIRE(form_valid(&entry->form) && catalog_find(catalog, entry->name) == entry);
    REQUIRE(form_bytes(&entry->form) <= LIMIT_ENTRY_BYTES && *form_label(&entry->form).text);
    REQUIRE(entry->difference <= (entry->per_rank ? DIFFERENCE_NONE : DIFFERENCE_DROPPED));
    struct layout_cursor start = catalog_boxes(catalog, entry), boxes = start;
    while (layout_next(&boxes))
        REQUIRE((size_t)boxes.at.writer < catalog->writers.count && form_holds(&boxes.form, &boxes.at.box));
    if (entry->per_rank || !form_bytes(&entry->form))
        return;
    struct layout_fault fault = {0};
    bool tiles = layout_tiles(&start, &fault);
    REQUIRE(tiles == (boxes_holding(start, fault.point) == 1));
}

static s3ckpt_status see_object(void *user, const char *key, uint64_t size, s3ckpt_error *error)
{
    (void)user, (void)size, (void)error;
    REQUIRE(key_classify(strchr(key, '/') + 1, &(struct commit_id){0}) == KEY_OBJECT);
    return S3CKPT_OK;
}

static void parse(const void *stored, struct frame frame)
{
    s3ckpt_error error;
    struct catalog catalog;
    if (catalog_parse(stored, frame, &catalog, &error) == S3CKPT_OK) {
        for (size_t i = 0; i < catalog.entries.count; i++)
            check_entry(&catalog, &catalog.entries.items[i]);
        struct manifest manifest = {.id.save = "0123456789abcdef0123456789abcdef-00000000-00000000"};
        REQUIRE(catalog_objects(&catalog, &manifest, "name", see_object, NULL, NULL) == S3CKPT_OK);
    }
    catalog_free(&catalog);
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    (void)text;
    struct buffer stored = {0};
    struct frame frame = fuzz_pack(data, size, &stored);
    parse(stored.data, frame);
    buffer_free(&stored);

    /* Large frames within the limit only slow the search. */
    unsigned long long decoded = ZSTD_getFrameContentSize(data, size);
    if (decoded < 64 * KIB || decoded > LIMIT_FRAME)
        parse(data, (struct frame){size, crc32c(0, data, size)});
}
