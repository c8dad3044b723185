/* Replicas in the memory of the simulated GPU, with ranks that are roots of one process. */
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size.h"
#include "test/support/gpu.h"
#include "test/support/scene.h"

enum { RANKS = 4, COLUMNS = 256 };

static void add_replica(struct scene *scene, int rank, const char *name, s3ckpt_tensor tensor)
{
    tensor.dtype = S3CKPT_U32;
    tensor.replica = rank;
    tensor.replicas = scene->world_size;
    OK(s3ckpt_add_tensor(scene->states[rank], name, &tensor));
}

static void add_matrix(struct scene *scene, int rank, void *data, int64_t rows)
{
    add_replica(scene, rank, "w", S3CKPT_TENSOR(.data = data, .ndim = 2, .shape = {rows, COLUMNS}));
}

static void *filled(size_t size, uint32_t seed)
{
    void *data = gpu_alloc(size);
    gpu_fill(data, size, seed, NULL);
    return data;
}

static void layers_are_shared_evenly_and_cross_the_bus_once(void **state)
{
    struct scene *scene = *state;
    enum { LAYERS = 8, SIZE = 1 << 20, TOTAL = 2 * LAYERS * SIZE };
    char *model = filled(TOTAL, 1), name[32];
    scene_launch(scene, RANKS, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_OFF));
    for (int rank = 0; rank < RANKS; rank++) {
        for (size_t i = 0; i < (size_t)2 * LAYERS; i++) {
            text_print(name, sizeof name, "layers.%zu.%s", i / 2, i % 2 ? "up" : "down");
            add_replica(scene, rank, name,
                        S3CKPT_TENSOR(.data = model + i * SIZE, .ndim = 1, .shape = {SIZE / 4}));
        }
    }
    struct sim_counts before = gpu_counts();
    OK(scene_save(scene, 1, NULL));
    assert_in_range(gpu_counts().bytes_to_host - before.bytes_to_host, TOTAL, TOTAL + RANKS * TOTAL / 100);
    assert_in_range(gpu_counts().copies - before.copies, 1, 2 * LAYERS * (RANKS + 2));
    for (int rank = 0; rank < RANKS; rank++)
        assert_int_equal(s3ckpt_job_report(scene->jobs[rank])->stored_bytes, TOTAL / RANKS);
    gpu_fill(model, TOTAL, 2, NULL);
    OK(scene_read(scene, 3));
    assert_true(gpu_is_filled(model, TOTAL, 1, NULL));
    gpu_free(model);
}

/* By their names alone, most of these would go to different replicas. The last two are other tensors. */
static void tied_weights_are_stored_once_and_restore_under_each_name(void **state)
{
    struct scene *scene = *state;
    enum { SIZE = 1 << 20, ROWS = SIZE / 4 / COLUMNS };
    const char *names[] = {"embedding", "head.0", "head.1", "head.2", "transposed", "unflagged"};
    char *weight = filled(SIZE, 1), *copies[COUNT_OF(names)];
    scene_launch(scene, RANKS, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_OFF));
    for (int rank = 0; rank < RANKS; rank++)
        for (size_t i = 0; i < COUNT_OF(names); i++)
            add_replica(scene, rank, names[i],
                        S3CKPT_TENSOR(.data = weight, .ndim = 2, .shape = {ROWS, COLUMNS},
                                      .strides = i == 4 ? S3CKPT_DIMS(1, ROWS) : NULL,
                                      .flags = i == 5 ? 0 : S3CKPT_TIED));
    OK(scene_save(scene, 1, NULL));
    uint64_t stored = 0;
    for (int rank = 0; rank < RANKS; rank++)
        stored += s3ckpt_job_report(scene->jobs[rank])->stored_bytes;
    assert_int_equal(stored, 3 * SIZE);

    scene_launch(scene, 1, S3CKPT_OPTIONS());
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        copies[i] = filled(SIZE, 2);
        add_replica(scene, 0, names[i],
                    S3CKPT_TENSOR(.data = copies[i], .ndim = 2, .shape = {ROWS, COLUMNS},
                                  .strides = i == 4 ? S3CKPT_DIMS(1, ROWS) : NULL));
    }
    OK(scene_read(scene, 0));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_true(gpu_is_filled(copies[i], SIZE, 1, NULL));
        gpu_free(copies[i]);
    }
    gpu_free(weight);
}

/* Each rank changes one word near each end of each range, where no sample lies. */
static void a_difference_that_the_samples_miss_is_never_spliced(void **state)
{
    struct scene *scene = *state;
    enum { ROWS = 1000, WORDS = ROWS * COLUMNS, CUT = WORDS / 2 + 100 * COLUMNS };
    const size_t places[] = {100, CUT - 100, CUT + 100, WORDS - 100};
    uint32_t *copies[RANKS], words[COUNT_OF(places)];
    scene_launch(scene, RANKS, S3CKPT_OPTIONS());
    for (int rank = 0; rank < RANKS; rank++) {
        copies[rank] = filled((size_t)4 * WORDS, 1);
        for (size_t i = 0; i < COUNT_OF(places); i++)
            gpu_write(copies[rank] + places[i], &rank, 4, NULL);
        for (int64_t start = 0; start < WORDS; start += CUT)
            add_replica(scene, rank, "w",
                        S3CKPT_TENSOR(.data = copies[rank] + start, .ndim = 2, .shape = {ROWS, COLUMNS},
                                      .flat = S3CKPT_RANGE(start, CUT)));
    }
    OK(scene_save(scene, 1, NULL));
    gpu_fill(copies[0], (size_t)4 * WORDS, 2, NULL);
    OK(scene_read(scene, 0));
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        gpu_read(&words[i], copies[0] + places[i], 4, NULL);
        assert_true(words[i] < RANKS && words[i] == words[0]);
    }
    for (int rank = 0; rank < RANKS; rank++)
        gpu_free(copies[rank]);
}

static void the_samples_find_trained_rows_and_a_trained_expert(void **state)
{
    struct scene *scene = *state;
    enum { VOCABULARY = 50000, TOKENS = 512, EXPERT_ROWS = 64, EXPERTS = 8 };
    static const uint32_t row[COLUMNS];
    uint32_t tokens[TOKENS];
    fill_noise(tokens, sizeof tokens, 1);
    for (int64_t expert = -1; expert < EXPERTS; expert++) {
        int64_t rows = expert < 0 ? VOCABULARY : EXPERTS * EXPERT_ROWS;
        char *copies[2];
        scene_launch(scene, 2, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_OFF));
        for (int rank = 0; rank < 2; rank++)
            add_matrix(scene, rank, copies[rank] = filled((size_t)rows * sizeof row, 1), rows);
        for (int64_t i = 0; i < (expert < 0 ? TOKENS : EXPERT_ROWS); i++) {
            int64_t trained = expert < 0 ? tokens[i] % VOCABULARY : expert * EXPERT_ROWS + i;
            gpu_write(copies[1] + (size_t)trained * sizeof row, row, sizeof row, NULL);
        }
        EXPECT(S3CKPT_MISMATCH, scene_save(scene, 1, NULL));
        assert_says(scene->error.message, "hold different data");
        gpu_free(copies[0]);
        gpu_free(copies[1]);
    }
}

/* Rank 1's copy is in host memory, transposed. */
static void replicas_in_two_kinds_of_memory_need_the_setting(void **state)
{
    struct scene *scene = *state;
    enum { ROWS = 300, WORDS = ROWS * COLUMNS };
    static uint32_t on_host[WORDS];
    void *on_gpu = filled(sizeof on_host, 1);
    for (int64_t step = 0; step < 3; step++) {
        for (uint32_t i = 0; i < WORDS; i++)
            on_host[i % COLUMNS * ROWS + i / COLUMNS] = FILL_WORD(step == 2 ? 5 : 1, i);
        scene_launch(
            scene, 2,
            S3CKPT_OPTIONS(.differing_replicas = step ? S3CKPT_REPLICAS_FIRST : S3CKPT_REPLICAS_FAIL));
        add_matrix(scene, 0, on_gpu, ROWS);
        add_replica(scene, 1, "w",
                    S3CKPT_TENSOR(.data = on_host, .ndim = 2, .shape = {ROWS, COLUMNS},
                                  .strides = S3CKPT_DIMS(1, ROWS)));
        if (!step) {
            EXPECT(S3CKPT_MISMATCH, scene_save(scene, step, NULL));
            assert_says(scene->error.message, "only one is in GPU memory");
            assert_says(scene->error.message, "differing_replicas");
            continue;
        }
        OK(scene_save(scene, step, NULL));
        assert_int_equal(strstr(s3ckpt_job_report(scene->jobs[0])->warnings, "\"w\" differs") != NULL,
                         step == 2);
        OK(scene_read(scene, 1));
        assert_int_equal(on_host[ROWS], FILL_WORD(1, 1));
    }
    gpu_free(on_gpu);
}

static void small_copies_are_compared_whole_and_kept_in_either_memory(void **state)
{
    struct scene *scene = *state;
    enum { ROWS = 64 };
    static uint32_t on_host[ROWS * COLUMNS];
    uint32_t *on_gpu = gpu_alloc(sizeof on_host), word;
    scene_launch(scene, 2, S3CKPT_OPTIONS());
    add_matrix(scene, 0, on_host, ROWS);
    add_matrix(scene, 1, on_gpu, ROWS);
    host_fill(on_host, sizeof on_host, 1);
    gpu_fill(on_gpu, sizeof on_host, 1, NULL);
    OK(scene_save(scene, 1, NULL));
    assert_string_equal(s3ckpt_job_report(scene->jobs[0])->warnings, "");

    gpu_write(on_gpu + 5000, &(uint32_t){7}, 4, NULL);
    OK(scene_save(scene, 2, NULL));
    gpu_fill(on_gpu, sizeof on_host, 2, NULL);
    host_fill(on_host, sizeof on_host, 2);
    OK(scene_read(scene, 0));
    OK(scene_read(scene, 1));
    gpu_read(&word, on_gpu + 5000, 4, NULL);
    assert_int_equal(word, 7);
    assert_true(gpu_is_filled(on_gpu, (size_t)4 * 5000, 1, NULL) &&
                host_is_filled(on_host, sizeof on_host, 1));
    gpu_free(on_gpu);
}

static void no_rule_of_the_driver_was_broken(void **state)
{
    (void)state;
    assert_int_equal(gpu_counts().violations, 0);
}

int main(void)
{
    unsetenv("S3CKPT_TEST_GPU");
    gpu_start();
    const struct CMUnitTest tests[] = {
        scene_test(layers_are_shared_evenly_and_cross_the_bus_once),
        scene_test(tied_weights_are_stored_once_and_restore_under_each_name),
        scene_test(a_difference_that_the_samples_miss_is_never_spliced),
        scene_test(the_samples_find_trained_rows_and_a_trained_expert),
        scene_test(replicas_in_two_kinds_of_memory_need_the_setting),
        scene_test(small_copies_are_compared_whole_and_kept_in_either_memory),
        cmocka_unit_test(no_rule_of_the_driver_was_broken),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
