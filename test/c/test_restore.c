/* What a restore accepts, reads and refuses, and what the API refuses before that. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/size.h"
#include "test/support/scene.h"

static unsigned char data[8 << 20];

static void add_vector(struct scene *scene, const char *name, void *at, s3ckpt_dtype dtype, int64_t count)
{
    OK(s3ckpt_add_tensor(scene->states[0], name,
                         &S3CKPT_TENSOR(.data = at, .dtype = dtype, .ndim = 1, .shape = {count})));
}

static void save_four(struct scene *scene)
{
    const char *names[] = {"a", "b", "c", "d"};
    fill_noise(data, sizeof data, 1);
    scene_launch(scene, 1, S3CKPT_OPTIONS());
    for (size_t i = 0; i < COUNT_OF(names); i++)
        add_vector(scene, names[i], data + i * 2 * MIB, S3CKPT_U8, 2 * MIB);
    double half = 0.5;
    OK(s3ckpt_add_double(scene->states[0], "half", &half));
    OK(scene_save(scene, 1, NULL));
    scene_launch(scene, 1, S3CKPT_OPTIONS());
    memset(data, 0, sizeof data);
}

static void every_misfit_is_told_before_anything_is_written(void **state)
{
    struct scene *scene = *state;
    int64_t whole = 3;
    save_four(scene);
    add_vector(scene, "a", data, S3CKPT_U8, 2 * MIB);
    add_vector(scene, "b", data, S3CKPT_I8, 2 * MIB);
    add_vector(scene, "c", data, S3CKPT_U8, 5);
    add_vector(scene, "z", data, S3CKPT_U8, 5);
    OK(s3ckpt_add_int(scene->states[0], "d", &whole));
    OK(s3ckpt_add_int(scene->states[0], "half", &whole));
    EXPECT(S3CKPT_MISMATCH, scene_read(scene, 0));
    const char *parts[] = {"in 5 entries",
                           "\"b\" is stored as u8[2097152], but asked for as i8[2097152]",
                           "asked for as u8[5]",
                           "\"z\" is missing",
                           "but asked for as a number",
                           "\"half\" is stored as 0.5"};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        assert_says(scene->error.message, parts[i]);
    assert_true(whole == 3 && !data[0] && memcmp(data, data + 1, sizeof data - 1) == 0);
}

static void a_subset_reads_only_its_own_bytes(void **state)
{
    struct scene *scene = *state;
    static unsigned char expected[sizeof data];
    save_four(scene);
    add_vector(scene, "c", data, S3CKPT_U8, 2 * MIB);
    OK(s3ckpt_add_bytes(scene->states[0], "newer", data, 4, S3CKPT_OPTIONAL));
    OK(s3ckpt_restore(scene->roots[0], 1, scene->states[0], NULL, NULL, NULL, &scene->error));
    fill_noise(expected, sizeof expected, 1);
    assert_memory_equal(data, expected + 4 * MIB, 2 * MIB);
    assert_int_equal(s3ckpt_restore_report(scene->roots[0])->stored_bytes, 2 * MIB);
}

static void a_run_of_rows_reads_little_more_than_itself(void **state)
{
    enum { ROW = 4099, ROWS = 12000, FIRST = 1777, COUNT = 32 * MIB / ROW + 1 };
    struct scene *scene = *state;
    unsigned char *whole = malloc((size_t)ROWS * ROW), *run = malloc((size_t)COUNT * ROW);
    assert_true(whole && run);
    fill_noise(whole, (size_t)ROWS * ROW, 2);
    scene_launch(scene, 3, S3CKPT_OPTIONS());
    for (int64_t rank = 0; rank < 3; rank++)
        OK(s3ckpt_add_tensor(scene->states[rank], "w",
                             &S3CKPT_TENSOR(.data = whole + rank * ROWS / 3 * ROW, .dtype = S3CKPT_U8,
                                            .ndim = 2, .shape = {ROWS, ROW},
                                            .offset = S3CKPT_DIMS(rank * ROWS / 3, 0),
                                            .extent = S3CKPT_DIMS(ROWS / 3, ROW))));
    OK(scene_save(scene, 1, NULL));
    scene_launch(scene, 1, S3CKPT_OPTIONS());
    OK(s3ckpt_add_tensor(scene->states[0], "w",
                         &S3CKPT_TENSOR(.data = run, .dtype = S3CKPT_U8, .ndim = 2, .shape = {ROWS, ROW},
                                        .offset = S3CKPT_DIMS(FIRST, 0), .extent = S3CKPT_DIMS(COUNT, ROW))));
    OK(s3ckpt_restore(scene->roots[0], 1, scene->states[0], NULL, NULL, NULL, &scene->error));
    assert_true(memcmp(run, whole + (size_t)FIRST * ROW, (size_t)COUNT * ROW) == 0);
    assert_in_range(s3ckpt_restore_report(scene->roots[0])->stored_bytes, COUNT * ROW, COUNT * ROW / 10 * 11);
    free(whole);
    free(run);
}

static void numbers_come_back_as_they_were(void **state)
{
    struct scene *scene = *state;
    const double reals[] = {0.1, -0.0, 1e-310, 1.7976931348623157e308, INFINITY, -INFINITY, NAN};
    double real;
    int64_t whole;
    scene_launch(scene, 1, S3CKPT_OPTIONS());
    OK(s3ckpt_add_double(scene->states[0], "real", &real));
    OK(s3ckpt_add_int(scene->states[0], "whole", &whole));
    for (size_t i = 0; i < COUNT_OF(reals); i++) {
        real = reals[i];
        whole = i % 2 ? INT64_MIN : INT64_MAX;
        OK(scene_save(scene, (int64_t)i, NULL));
        real = 9;
        whole = 9;
        OK(scene_read(scene, 0));
        assert_memory_equal(&real, &reals[i], sizeof real);
        assert_int_equal(whole, i % 2 ? INT64_MIN : INT64_MAX);
    }
}

static void list_damage(void *user, const char *key, const char *entry, const char *problem)
{
    buffer_print(user, "%s %s %s|", strstr(key, "/data/") ? "data" : "index", entry ? entry : "-", problem);
}

static void verify_finds(struct scene *scene, bool quick, const char *expected)
{
    s3ckpt_checkpoint *checkpoint;
    struct buffer found = {0};
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[0], 1, NULL, &scene->error));
    EXPECT(*expected ? S3CKPT_DAMAGED : S3CKPT_OK,
           s3ckpt_checkpoint_verify(checkpoint, quick, list_damage, &found, &scene->error));
    assert_string_equal(buffer_text(&found), expected);
    buffer_free(&found);
    s3ckpt_checkpoint_close(checkpoint);
}

static void damage_is_named_and_spares_other_entries(void **state)
{
    struct scene *scene = *state;
    save_four(scene);
    verify_finds(scene, false, "");
    FILE *file = fopen(scene_file(scene, "1steps/*/data/*"), "r+");
    assert_true(file && fseek(file, 3 * MIB - 2, SEEK_SET) == 0 && fputs("flip", file) >= 0 &&
                fclose(file) == 0);
    verify_finds(scene, true, "");
    verify_finds(scene, false, "data b fails its checksum|");
    add_vector(scene, "a", data, S3CKPT_U8, 2 * MIB);
    OK(scene_read(scene, 0));
    add_vector(scene, "b", data, S3CKPT_U8, 2 * MIB);
    EXPECT(S3CKPT_DAMAGED, scene_read(scene, 0));
    assert_says(scene->error.message, "the chunk of \"b\"");

    assert_int_equal(truncate(scene_file(scene, "1steps/*/data/*"), MIB), 0);
    EXPECT(S3CKPT_DAMAGED, scene_read(scene, 0));
    verify_finds(
        scene, true,
        "data a wrong size|data b wrong size|data c wrong size|data d wrong size|data half wrong size|");
    assert_int_equal(unlink(scene_file(scene, "1steps/*/index/*")), 0);
    verify_finds(scene, false,
                 "index a missing|index b missing|index c missing|index d missing|index half missing|data - "
                 "wrong size|");
}

static void wrong_descriptions_are_refused_by_name(void **state)
{
    struct scene *scene = *state;
    const s3ckpt_tensor wrong[] = {
        {.data = data, .dtype = S3CKPT_F32},
        S3CKPT_TENSOR(.data = data),
        S3CKPT_TENSOR(.dtype = S3CKPT_F32),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .ndim = 9),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .ndim = 1, .shape = {-1}),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .ndim = 2,
                      .shape = {INT64_C(1) << 40, INT64_C(1) << 40}),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .ndim = 1, .shape = {4}, .offset = S3CKPT_DIMS(2),
                      .extent = S3CKPT_DIMS(3)),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .ndim = 1, .shape = {4}, .strides = S3CKPT_DIMS(-1)),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .ndim = 1, .shape = {4},
                      .strides = S3CKPT_DIMS(INT64_MAX / 4)),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .replica = 2, .replicas = 2),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .flat = S3CKPT_RANGE(-1, 1)),
        S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_F32, .flags = 1 << 20),
    };
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        scene_launch(scene, 1, S3CKPT_OPTIONS());
        assert_int_equal(s3ckpt_add_tensor(scene->states[0], "t", &wrong[i]), S3CKPT_INVALID);
        EXPECT(S3CKPT_INVALID, scene_save(scene, 1, NULL));
        assert_says(scene->error.message, "entry \"t\": ");
    }
    assert_null(scene_file(scene, "*"));
}

static void wrong_options_are_refused(void **state)
{
    struct scene *scene = *state;
    const s3ckpt_options wrong[] = {
        S3CKPT_OPTIONS(.keep = -1),
        S3CKPT_OPTIONS(.world_size = 2),
        S3CKPT_OPTIONS(.world_size = 2, .run_id = "slurm-1234"),
        S3CKPT_OPTIONS(.rank = 1),
        S3CKPT_OPTIONS(.name_template = "ckpt"),
        S3CKPT_OPTIONS(.memory_budget = 1000),
        S3CKPT_OPTIONS(.part_size = MIB),
        S3CKPT_OPTIONS(.connections = -1),
        S3CKPT_OPTIONS(.timeout_seconds = NAN),
    };
    s3ckpt_root *root;
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        EXPECT(S3CKPT_INVALID, s3ckpt_open(&root, scene->folder, &wrong[i], &scene->error));
        assert_null(root);
    }
    struct {
        s3ckpt_options options;
        int64_t novelty;
    } newer = {{.struct_size = sizeof newer}, 1};
    EXPECT(S3CKPT_TOO_NEW, s3ckpt_open(&root, scene->folder, &newer.options, &scene->error));
    newer.novelty = 0;
    OK(s3ckpt_open(&root, scene->folder, &newer.options, &scene->error));
    OK(s3ckpt_close(root, &scene->error));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scene_test(every_misfit_is_told_before_anything_is_written),
        scene_test(a_subset_reads_only_its_own_bytes),
        scene_test(a_run_of_rows_reads_little_more_than_itself),
        scene_test(numbers_come_back_as_they_were),
        scene_test(damage_is_named_and_spares_other_entries),
        scene_test(wrong_descriptions_are_refused_by_name),
        scene_test(wrong_options_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
