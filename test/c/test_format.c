/* The pure parts of the format: boxes, tilings, names, keys and records. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/spread.h"
#include "codec/crc32c.h"
#include "commit/receipt.h"
#include "format/catalog.h"
#include "format/index.h"
#include "test/support/scene.h"

#define RUN "0123456789abcdef0123456789abcdef"
#define SAVE RUN "-00000001-89abcdef"

static void a_range_becomes_few_boxes_in_order(void **state)
{
    (void)state;
    struct box box = {{1, 2, 3}, {3, 4, 5}};
    int64_t strides[3];
    box_strides(3, &box, 1, strides);
    for (int64_t start = 0; start < 60; start++) {
        for (int64_t end = start + 1; end <= 60; end++) {
            int boxes = 0;
            int64_t at = start;
            for (struct box part; at < end; boxes++) {
                int64_t taken = box_take(3, &box, at, end - at, &part);
                assert_int_equal(box_distance(3, &box, &part, strides), at);
                assert_int_equal(box_elements(3, &part), taken);
                at += taken;
            }
            assert_int_equal(at, end);
            assert_in_range(boxes, 1, 5);
        }
    }
}

/* Small enough that random boxes often tile, and that every element can be counted. */
static void the_tiling_check_agrees_with_counting(void **state)
{
    (void)state;
    struct form form = {S3CKPT_KIND_TENSOR, S3CKPT_F32, 2, {2, 3}};
    uint64_t random = 0;
    int exact = 0;
    for (int round = 0; round < 20000; round++) {
        int covers[2][3] = {{0}};
        struct buffer layout = {0};
        struct placed last = {0}, boxes[4] = {{0}};
        for (int64_t writer = 0; writer <= round % 4; writer++) {
            struct box *box = &boxes[writer].box;
            for (int d = 0; d < 2; d++) {
                box->offset[d] = (int64_t)(hash_mix(++random) % (uint64_t)form.shape[d]);
                box->extent[d] =
                    (int64_t)(hash_mix(++random) % (uint64_t)(form.shape[d] - box->offset[d] + 1));
            }
            for (int64_t i = 0; i < box->extent[0] * box->extent[1]; i++)
                covers[box->offset[0] + i / box->extent[1]][box->offset[1] + i % box->extent[1]]++;
            boxes[writer].writer = writer;
            layout_put(&layout, 2, &last, &boxes[writer]);
        }
        struct layout_cursor cursor = layout_begin(wire_over(layout.data, layout.size), &form, 4);
        struct layout_fault fault;
        bool tiles = layout_tiles(&cursor, &fault);
        assert_int_equal(tiles, memcmp(covers, (int[]){1, 1, 1, 1, 1, 1}, sizeof covers) == 0);
        exact += tiles;
        if (!tiles) {
            int count = covers[fault.point[0]][fault.point[1]];
            assert_int_not_equal(count, 1);
            assert_int_equal(fault.writers[1] >= 0, count > 1);
        }
        buffer_free(&layout);
    }
    assert_in_range(exact, 100, 19000);
}

static void only_canonical_names_are_steps(void **state)
{
    (void)state;
    int64_t step;
    assert_true(name_to_step("{step}steps", "0steps", &step) && step == 0);
    assert_true(name_to_step("v2-{step}0", "v2-1230", &step) && step == 123);
    assert_true(name_to_step("{step}", "9223372036854775807", &step) && step == INT64_MAX);
    const char *others[] = {
        "steps", "007steps", "-1steps", "1steps-old", "1e3steps", " 1steps", "9223372036854775808steps"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_false(name_to_step("{step}steps", others[i], &step));
    const char *templates[] = {"", "steps", "{step}{step}", "a/{step}", ".{step}", "{step}\n", "\xff{step}"};
    for (size_t i = 0; i < COUNT_OF(templates); i++)
        assert_int_equal(template_check(templates[i], NULL), S3CKPT_INVALID);
}

static void only_keys_written_here_are_recognised(void **state)
{
    (void)state;
    struct commit_id id = {12, 3, SAVE}, read;
    struct writer_id writer = {123456, 7};
    assert_int_equal(key_classify(key_manifest("n", &id).text + 2, &read), KEY_MANIFEST);
    assert_true(commit_id_compare(&id, &read) == 0 && read.timeline == 3);
    assert_int_equal(key_classify(key_data("n", SAVE, writer, 10).text + 2, &read), KEY_OBJECT);
    assert_int_equal(key_classify(key_index("n", SAVE, writer).text + 2, &read), KEY_OBJECT);
    assert_int_equal(key_classify(key_catalog("n", SAVE, 7).text + 2, &read), KEY_OBJECT);
    assert_int_equal(key_classify(key_mark("n", SAVE, 7).text + 2, &read), KEY_MARK);
    assert_int_equal(key_classify("pin", &read), KEY_PIN);
    const char *others[] = {"",
                            "pins",
                            "manifest-1-1-" SAVE ".json.bak",
                            "manifest-01-1-" SAVE ".json",
                            SAVE,
                            SAVE "/notes.txt",
                            SAVE "/data/3-00000007-0",
                            SAVE "/index/00003-00000007/x"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_int_equal(key_classify(others[i], &read), KEY_FOREIGN);

    char save[SAVE_ID_SIZE];
    save_id_make(RUN, 1, "s3://b/run", "1steps", save);
    assert_true(save_id_is_native(save, "s3://b/run", "1steps"));
    assert_false(save_id_is_native(save, "s3://b/run2", "1steps") ||
                 save_id_is_native(save, "s3://b/run", "2steps"));
}

static void receipts_survive_their_text(void **state)
{
    (void)state;
    struct receipt receipt = {SAVE, {4095, 0xfffffffe}, 5000, {100, 7}}, read;
    struct key text = receipt_text(&receipt);
    assert_true(receipt_parse(text.text, &read));
    assert_string_equal(receipt_text(&read).text, text.text);
    assert_false(receipt_parse(SAVE, &read) || receipt_parse(key_format("%s-0", text.text).text, &read));
}

static void write_manifest(struct buffer *text)
{
    struct manifest manifest = {.name = "7steps",
                                .name_template = "{step}steps",
                                .id = {2, 1, SAVE},
                                .step = 7,
                                .world_size = 3,
                                .catalog = {10, 20},
                                .metadata = "{\"loss\": 0.5}"};
    assert_int_equal(manifest_write(&manifest, text, NULL), S3CKPT_OK);
}

static void any_changed_byte_damages_a_manifest(void **state)
{
    (void)state;
    struct buffer text = {0};
    struct manifest read;
    write_manifest(&text);
    assert_int_equal(manifest_parse(text.data, text.size, &read, NULL), S3CKPT_OK);
    assert_true(read.step == 7 && read.world_size == 3 && read.catalog.crc32c == 20);
    assert_string_equal(read.metadata, "{\"loss\":0.5}");
    manifest_free(&read);
    for (size_t i = 0; i < text.size; i++) {
        assert_int_equal(manifest_parse(text.data, i, &read, NULL), S3CKPT_DAMAGED);
        text.data[i] ^= 2;
        assert_int_equal(manifest_parse(text.data, text.size, &read, NULL), S3CKPT_DAMAGED);
        text.data[i] ^= 2;
    }
    buffer_free(&text);
}

static s3ckpt_status parse_edited(const char *from, const char *to, s3ckpt_error *error)
{
    struct buffer text = {0}, edited = {0};
    struct manifest read;
    write_manifest(&text);
    buffer_truncate(&text, text.size - 27);
    const char *at = strstr(text.data, from);
    assert_non_null(at);
    buffer_print(&edited, "%.*s%s%s", (int)(at - text.data), text.data, to, at + strlen(from));
    buffer_print(&edited, ",\n  \"crc32c\": \"%08x\"\n}\n", crc32c(0, edited.data, edited.size));
    s3ckpt_status status = manifest_parse(edited.data, edited.size, &read, error);
    manifest_free(&read);
    buffer_free(&text);
    buffer_free(&edited);
    return status;
}

static void text_is_utf8_exactly_where_json_takes_it(void **state)
{
    (void)state;
    static const char edges[] = "a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5\xf8";
    for (size_t n = 0; n < sizeof edges * sizeof edges * sizeof edges * sizeof edges; n++) {
        char text[5] = {0};
        for (size_t i = 0, rest = n; i < 4; i++, rest /= sizeof edges)
            text[i] = edges[rest % sizeof edges];
        json_t *taken = json_string(text);
        assert_int_equal(text_is_utf8(text), taken != NULL);
        json_decref(taken);
    }
}

static void a_newer_manifest_asks_for_an_upgrade(void **state)
{
    (void)state;
    s3ckpt_error error;
    assert_status(parse_edited("\"format\": 1", "\"format\": 2", &error), S3CKPT_TOO_NEW, &error);
    assert_says(error.message, "upgrade s3ckpt");
    assert_status(parse_edited("[]", "[\"deltas\"]", &error), S3CKPT_TOO_NEW, &error);
    assert_says(error.message, "\"deltas\"; upgrade s3ckpt");
    assert_status(parse_edited("[]", "[], \"novelty\": 1", &error), S3CKPT_OK, &error);
    assert_status(parse_edited("\"step\": 7", "\"step\": 8", &error), S3CKPT_DAMAGED, &error);
    assert_status(parse_edited("\"world_size\": 3", "\"world_size\": 0", &error), S3CKPT_DAMAGED, &error);
}

static bool chunks_add_up(struct chunk chunk)
{
    struct index_builder builder = {0};
    struct record record = {.form = {S3CKPT_KIND_TENSOR, S3CKPT_F32, 1, {4}}};
    struct index_summary summary = {.object_sizes = (uint64_t[]){20}, .object_count = 1};
    index_add_chunk(&builder, &chunk);
    index_add_piece(&builder, 1, &(struct box){{0}, {4}});
    record.pieces = wire_over(builder.pieces.data, builder.pieces.size);
    struct piece piece;
    assert_true(index_next_piece(&record, &piece));
    while (index_next_chunk(&piece, &summary, &chunk)) {
    }
    index_builder_free(&builder);
    return !piece.chunks.bad;
}

static void chunks_must_fill_their_piece_from_within_their_object(void **state)
{
    (void)state;
    assert_true(chunks_add_up((struct chunk){.offset = 4, .stored_size = 16, .raw_size = 16}));
    assert_false(chunks_add_up((struct chunk){.offset = 5, .stored_size = 16, .raw_size = 16}));
    assert_false(chunks_add_up((struct chunk){.object = 1, .stored_size = 16, .raw_size = 16}));
    assert_false(chunks_add_up((struct chunk){.stored_size = 12, .raw_size = 12}));
    assert_false(chunks_add_up((struct chunk){.stored_size = 20, .raw_size = 20}));
    assert_false(chunks_add_up((struct chunk){.stored_size = 8, .raw_size = 16}));
    assert_false(chunks_add_up((struct chunk){.stored_size = 16, .raw_size = 16, .codec = CODEC_COUNT}));
}

static void a_spread_sums_up_the_ranks(void **state)
{
    (void)state;
    s3ckpt_spread spread = spread_of((double[]){4, 2, 9, 4, 5, 7, 4, 5}, 8);
    assert_true(spread.min == 2 && spread.max == 9 && spread.mean == 5 && spread.median == 4.5 &&
                spread.deviation == 2);
    assert_int_equal(spread.slowest_rank, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_range_becomes_few_boxes_in_order),
        cmocka_unit_test(the_tiling_check_agrees_with_counting),
        cmocka_unit_test(only_canonical_names_are_steps),
        cmocka_unit_test(only_keys_written_here_are_recognised),
        cmocka_unit_test(receipts_survive_their_text),
        cmocka_unit_test(any_changed_byte_damages_a_manifest),
        cmocka_unit_test(text_is_utf8_exactly_where_json_takes_it),
        cmocka_unit_test(a_newer_manifest_asks_for_an_upgrade),
        cmocka_unit_test(chunks_must_fill_their_piece_from_within_their_object),
        cmocka_unit_test(a_spread_sums_up_the_ranks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
