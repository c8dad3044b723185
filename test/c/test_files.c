/* Import and export through the C API, where the sanitizers see them. */
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../support/testing.h"
#include "base/size.h"
#include "files/safetensors.h"
#include "format/keys.h"
#include "store/store.h"

#define assert_ok(status) assert_status(status, S3CKPT_OK, &error)

enum { ROWS = 5000, COLUMNS = 1000 };

static char *top;
static struct buffer model;
static s3ckpt_root *root;
static s3ckpt_checkpoint *checkpoint;
static s3ckpt_error error;
static atomic_bool interrupting;

static struct key place(const char *relative)
{
    return key_format("%s/%s", top, relative);
}

static bool interrupted(void *user)
{
    (void)user;
    return interrupting;
}

static void write_file(const char *relative, const void *data, size_t size)
{
    FILE *file = fopen(place(relative).text, "w");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

static void assert_file_ends_with(const char *relative, const void *data, size_t size)
{
    FILE *file = fopen(place(relative).text, "r");
    char *found = malloc(size);
    assert_true(file && found && fseek(file, -(long)size, SEEK_END) == 0);
    assert_int_equal(fread(found, 1, size, file), size);
    assert_true(memcmp(found, data, size) == 0);
    fclose(file);
    free(found);
}

/* Whole numbers below 256, which bf16 holds exactly. */
static float weight(size_t row, size_t column)
{
    return (float)((row * 7 + column) % 256);
}

/* The three bytes at the start leave the weights unaligned, so that units and parts cut through elements. */
static void make_model(void)
{
    const struct safetensor tensors[] = {
        {.name = "flags", .dtype = S3CKPT_U8, .ndim = 1, .shape = {3}, .bytes = 3},
        {.name = "w",
         .dtype = S3CKPT_F32,
         .ndim = 2,
         .shape = {ROWS, COLUMNS},
         .bytes = sizeof(float) * ROWS * COLUMNS}};
    assert_ok(safetensors_write(&model, tensors, COUNT_OF(tensors), NULL, &error));
    buffer_append(&model, "abc", 3);
    for (size_t i = 0; i < ROWS * COLUMNS; i++)
        buffer_append(&model, &(float){weight(i / COLUMNS, i % COLUMNS)}, sizeof(float));
    assert_false(model.failed);
}

/* The folder is deleted while its save is still in flight. */
static int import_a_folder(void **unused)
{
    (void)unused;
    top = temp_folder_new();
    make_model();
    assert_int_equal(mkdir(place("in").text, 0700), 0);
    write_file("in/model.safetensors", model.data, model.size);
    write_file("in/config.json", "{}", 2);

    s3ckpt_job *job;
    assert_ok(s3ckpt_open(
        &root, place("root").text,
        &S3CKPT_OPTIONS(.interrupted = interrupted, .connections = 2, .memory_budget = 16 * MIB), &error));
    assert_ok(s3ckpt_import(root, 1, place("in").text, NULL, &job, &error));
    temp_folder_free(strdup(place("in").text));
    assert_ok(s3ckpt_job_wait(job, -1, &error));
    s3ckpt_job_free(job);
    assert_ok(s3ckpt_checkpoint_open(&checkpoint, root, 1, NULL, &error));
    return 0;
}

static int clean_up(void **unused)
{
    (void)unused;
    s3ckpt_checkpoint_close(checkpoint);
    assert_ok(s3ckpt_close(root, &error));
    buffer_free(&model);
    temp_folder_free(top);
    return 0;
}

static void a_trainer_loads_its_slice_of_an_imported_tensor(void **unused)
{
    float slice[2][3];
    s3ckpt_state *state;
    (void)unused;
    assert_ok(s3ckpt_state_new(&state));
    s3ckpt_add_tensor(state, "w",
                      &S3CKPT_TENSOR(.data = slice, .dtype = S3CKPT_F32, .ndim = 2, .shape = {ROWS, COLUMNS},
                                     .offset = S3CKPT_DIMS(4000, 500), .extent = S3CKPT_DIMS(2, 3)));
    assert_ok(s3ckpt_checkpoint_read(checkpoint, state, NULL, &error));
    for (size_t i = 0; i < 6; i++)
        assert_true(slice[i / 3][i % 3] == weight(4000 + i / 3, 500 + i % 3));
    s3ckpt_state_free(state);
}

static void interrupt_half_way(void *user, uint64_t done, uint64_t total)
{
    (void)user;
    if (done > total / 2 && !interrupting) {
        interrupting = true;
        usleep(300000);
    }
}

static void an_interrupted_export_is_taken_up(void **unused)
{
    (void)unused;
    s3ckpt_status status = s3ckpt_export(checkpoint, place("out").text,
                                         &S3CKPT_EXPORT_OPTIONS(.progress = interrupt_half_way), &error);
    interrupting = false;
    assert_status(status, S3CKPT_CANCELLED, &error);
    assert_int_not_equal(access(place("out/model.safetensors").text, F_OK), 0);

    assert_ok(s3ckpt_export(checkpoint, place("out").text, NULL, &error));
    assert_file_ends_with("out/model.safetensors", model.data, model.size);
    assert_file_ends_with("out/config.json", "{}", 2);
    assert_status(s3ckpt_export(checkpoint, place("out").text, NULL, &error), S3CKPT_EXISTS, &error);
}

static void a_slice_is_converted_into_its_shard(void **unused)
{
    static uint16_t expected[ROWS][COLUMNS / 2];
    (void)unused;
    for (size_t row = 0; row < ROWS; row++) {
        for (size_t column = 0; column < COLUMNS / 2; column++) {
            uint32_t bits;
            memcpy(&bits, &(float){weight(row, COLUMNS / 2 + column)}, sizeof bits);
            expected[row][column] = (uint16_t)(bits >> 16);
        }
    }
    assert_ok(s3ckpt_export(checkpoint, place("half").text,
                            &S3CKPT_EXPORT_OPTIONS(.dtype = S3CKPT_BF16, .rank = 1, .world_size = 2, .dim = 1,
                                                   .max_shard_bytes = 100),
                            &error));
    assert_file_ends_with("half/model-00001-of-00002.safetensors", "abc", 3);
    assert_file_ends_with("half/model-00002-of-00002.safetensors", expected, sizeof expected);
}

/* The first half of every row comes before any second half, so more blocks are open than there is memory for.
 */
static void column_shards_fill_a_large_file(void **unused)
{
    const char *weights = model.data + model.size - sizeof(float) * ROWS * COLUMNS;
    s3ckpt_state *state;
    s3ckpt_checkpoint *columns;
    (void)unused;
    assert_ok(s3ckpt_state_new(&state));
    for (int64_t first = 0; first < COLUMNS; first += COLUMNS / 2)
        s3ckpt_add_tensor(
            state, "w",
            &S3CKPT_TENSOR(.data = (char *)weights + sizeof(float) * (size_t)first, .dtype = S3CKPT_F32,
                           .ndim = 2, .shape = {ROWS, COLUMNS}, .offset = S3CKPT_DIMS(0, first),
                           .extent = S3CKPT_DIMS(ROWS, COLUMNS / 2), .strides = S3CKPT_DIMS(COLUMNS, 1)));
    assert_ok(s3ckpt_save(root, 3, state, NULL, &S3CKPT_SAVE_OPTIONS(.blocking = true), NULL, &error));
    s3ckpt_state_free(state);
    assert_ok(s3ckpt_checkpoint_open(&columns, root, 3, NULL, &error));
    assert_ok(s3ckpt_export(columns, place("columns").text, NULL, &error));
    s3ckpt_checkpoint_close(columns);
    assert_file_ends_with("columns/model.safetensors", weights, sizeof(float) * ROWS * COLUMNS);
}

static void an_export_to_a_bucket_goes_in_parts(void **unused)
{
    const char *bucket = getenv("S3CKPT_TEST_S3");
    char id[S3CKPT_RUN_ID_SIZE];
    (void)unused;
    if (!bucket)
        skip();
    assert_ok(s3ckpt_new_run_id(id, &error));
    struct key url = key_format("%s/%s", bucket, id);
    assert_ok(s3ckpt_export(checkpoint, url.text, NULL, &error));
    assert_status(s3ckpt_export(checkpoint, url.text, NULL, &error), S3CKPT_EXISTS, &error);

    struct store *store;
    struct buffer found = {0};
    assert_ok(store_open(&store, url.text, NULL, NULL, &error));
    assert_ok(
        store->ops->load(store, "model.safetensors", model.size, &found, &(struct call){.error = &error}));
    assert_true(found.size == model.size && memcmp(found.data, model.data, model.size) == 0);
    buffer_free(&found);
    store->ops->close(store);
}

static void norms_add_up_across_chunks(void **unused)
{
    const s3ckpt_entry *entries[] = {s3ckpt_checkpoint_find(checkpoint, "w"),
                                     s3ckpt_checkpoint_find(checkpoint, "config.json")};
    s3ckpt_norms norms[2];
    double sum = 0, squares = 0;
    (void)unused;
    for (size_t i = 0; i < ROWS * COLUMNS; i++) {
        double value = weight(i / COLUMNS, i % COLUMNS);
        sum += value;
        squares += value * value;
    }
    assert_ok(s3ckpt_checkpoint_norms(checkpoint, entries, 1, norms, &error));
    assert_true(norms[0].sum == sum && fabs(norms[0].norm - sqrt(squares)) < 1e-6);
    assert_status(s3ckpt_checkpoint_norms(checkpoint, entries, 2, norms, &error), S3CKPT_INVALID, &error);
}

static void wrong_options_are_refused(void **unused)
{
    const s3ckpt_export_options wrong[] = {
        S3CKPT_EXPORT_OPTIONS(.dtype = S3CKPT_I8), S3CKPT_EXPORT_OPTIONS(.rank = 1),
        S3CKPT_EXPORT_OPTIONS(.world_size = 2, .dim = 8), S3CKPT_EXPORT_OPTIONS(.select_count = 1)};
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_status(s3ckpt_export(checkpoint, place("never").text, &wrong[i], &error), S3CKPT_INVALID,
                      &error);
    assert_int_not_equal(access(place("never").text, F_OK), 0);
    assert_status(s3ckpt_import(root, 2, "", NULL, NULL, &error), S3CKPT_INVALID, &error);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trainer_loads_its_slice_of_an_imported_tensor),
        cmocka_unit_test(an_interrupted_export_is_taken_up),
        cmocka_unit_test(a_slice_is_converted_into_its_shard),
        cmocka_unit_test(column_shards_fill_a_large_file),
        cmocka_unit_test(an_export_to_a_bucket_goes_in_parts),
        cmocka_unit_test(norms_add_up_across_chunks),
        cmocka_unit_test(wrong_options_are_refused),
    };
    return cmocka_run_group_tests(tests, import_a_folder, clean_up);
}
