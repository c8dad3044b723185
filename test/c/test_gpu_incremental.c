/* Incremental saves of GPU memory, which overlap, and whose batches are encoded side by side. */
#include "test/support/gpu_model.h"
#include "test/support/gpu_test.h"

enum { STEPS = 4, NUDGE_SPACING = 997 };
#define SIZE (5 * MIB + 12)

/* At each step, one more float in every thousand or so has moved by a unit. */
static void make_weights(uint32_t *words, int64_t step)
{
    fill_noise(words, SIZE, 1);
    for (size_t first = 0; first < (size_t)step; first++)
        for (size_t i = first; i < SIZE / sizeof *words; i += NUDGE_SPACING)
            words[i]++;
}

static s3ckpt_state *describe(void *weights, void *frozen)
{
    s3ckpt_state *state;
    ok(s3ckpt_state_new(&state));
    s3ckpt_tensor tensor =
        S3CKPT_TENSOR(.data = weights, .dtype = S3CKPT_F32, .ndim = 1, .shape = {SIZE / 4});
    ok(s3ckpt_add_tensor(state, "weights", &tensor));
    tensor.data = frozen;
    tensor.dtype = S3CKPT_I32;
    ok(s3ckpt_add_tensor(state, "frozen", &tensor));
    return state;
}

static void save_and_restore(size_t spare_size)
{
    gpu.sim_reset(7);
    struct sim_counts before = gpu_counts();
    CUstream stream = gpu_stream_new();
    void *weights = gpu_alloc(SIZE), *frozen = gpu_alloc(SIZE),
         *spare = spare_size ? gpu_alloc(spare_size) : NULL;
    static uint32_t wanted[SIZE / 4], found[SIZE / 4];
    s3ckpt_state *state = describe(weights, frozen);
    s3ckpt_root *root;
    s3ckpt_job *jobs[STEPS];
    ok(s3ckpt_open(&root, scratch_root(),
                   &S3CKPT_OPTIONS(.incremental = true, .keep = 1, .threads = 3, .memory_budget = 60 * MIB),
                   &error));
    gpu_fill(frozen, SIZE, 5, stream);
    for (int step = 0; step < STEPS; step++) {
        make_weights(wanted, step);
        gpu_write(weights, wanted, SIZE, stream);
        ok(s3ckpt_save(root, step, state, stream,
                       &S3CKPT_SAVE_OPTIONS(.spare = spare, .spare_size = spare_size), &jobs[step], &error));
        ok(s3ckpt_fence(root, stream, &error));
    }
    for (int step = 0; step < STEPS; step++) {
        ok(s3ckpt_job_wait(jobs[step], -1, &error));
        assert_in_range(s3ckpt_job_report(jobs[step])->stored_bytes, 1, step ? SIZE / 500 : 2 * SIZE);
        s3ckpt_job_free(jobs[step]);
        gpu_fill(weights, SIZE, 9, stream);
        gpu_fill(frozen, SIZE, 9, stream);
        ok(s3ckpt_restore(root, step, state, stream, NULL, NULL, &error));
        make_weights(wanted, step);
        gpu_read(found, weights, SIZE, stream);
        assert_true(memcmp(found, wanted, SIZE) == 0 && gpu_is_filled(frozen, SIZE, 5, stream));
    }
    ok(s3ckpt_close(root, &error));
    s3ckpt_state_free(state);
    gpu_free(weights);
    gpu_free(frozen);
    if (spare)
        gpu_free(spare);
    GPU(cuStreamDestroy_v2, stream);
    scratch_root_remove();
    assert_driver_clean(before);
}

TEST(only_the_differences_are_stored_and_every_step_comes_back)
{
    save_and_restore(0);
}

TEST(the_same_holds_through_spare_memory)
{
    save_and_restore(4 * MIB);
}

int main(void)
{
    unsetenv("S3CKPT_TEST_GPU");
    gpu_start();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_differences_are_stored_and_every_step_comes_back),
        cmocka_unit_test(the_same_holds_through_spare_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
