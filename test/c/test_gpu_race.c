/*
 * Races kernels against saves and restores through the public API, and compares bytes. It runs under the
 * simulated driver in seeded schedules, and with S3CKPT_TEST_GPU=real on hardware.
 */
#include "test/support/gpu_model.h"
#include "test/support/gpu_test.h"

enum { STALE = 999 };

static int gpus;

struct race {
    size_t large_size;
    uint64_t budget;
    size_t spare_size; /* If this is set, both saves borrow the same spare memory, and there is no fence. */
    bool default_stream, refuse_pinning;
};

/* Hardware has no seeded schedule. A slow kernel at varying places lets either side win there. */
static void dawdle(uint32_t turn, CUstream stream)
{
    gpu_spin(turn % 3 * 0.01, stream);
}

/* Saves two steps, the second while the first may be in flight, overwriting everything as early as is
 * allowed. */
static void train(s3ckpt_root *root, const struct model *model, const s3ckpt_save_options *options,
                  uint32_t seed)
{
    dawdle(seed, model->stream);
    model_set(model, 1);
    for (uint32_t step = 1; step <= 2; step++) {
        ok(s3ckpt_save(root, step, model->state, model->stream, options, NULL, &error));
        model_forward(model, step + 1);
        dawdle(seed / 3, model->stream);
        if (!options->spare)
            ok(s3ckpt_fence(root, model->stream, &error));
        model_update(model, step + 1);
    }
    ok(s3ckpt_flush(root, &error));
    assert_int_equal(model_first_wrong(model, 3, 3), PART_COUNT);
}

static void restore_behind_a_kernel(s3ckpt_root *root, const struct model *model, uint32_t step)
{
    dawdle(step, model->stream);
    model_set(model, STALE);
    ok(s3ckpt_restore(root, step, model->state, model->stream, NULL, NULL, &error));
    assert_int_equal(model_first_wrong(model, step, STALE), PART_COUNT);
}

static void run(struct race race, uint32_t seeds)
{
    if (gpus == 0)
        skip_because("the driver finds no GPU");
    if (race.refuse_pinning && !gpu.sim_refuse_pinning)
        skip();
    struct model model;
    CUstream stream = race.default_stream ? NULL : gpu_stream_new();
    size_t scale = gpu.sim_reset ? 1 : 16;
    model_new(&model, gpus, race.large_size * scale, 200, stream);
    s3ckpt_save_options options = S3CKPT_SAVE_OPTIONS(.spare_size = race.spare_size * scale);
    options.spare = race.spare_size ? gpu_alloc(options.spare_size) : NULL;
    struct sim_counts before = gpu_counts();
    for (uint32_t seed = 0; seed < seeds; seed++) {
        if (gpu.sim_reset) {
            gpu.sim_reset(seed);
            gpu.sim_refuse_pinning(race.refuse_pinning);
        }
        s3ckpt_root *root;
        ok(model_open(&model, &root, scratch_root(), &S3CKPT_OPTIONS(.memory_budget = race.budget), &error));
        train(root, &model, &options, seed);
        restore_behind_a_kernel(root, &model, 1);
        restore_behind_a_kernel(root, &model, 2);
        ok(s3ckpt_close(root, &error));
        assert_int_equal(gpu_counts().device_allocations, 0);
        assert_driver_clean(before);
    }
    scratch_root_remove();
    model_free(&model);
    if (options.spare)
        gpu_free(options.spare);
    if (stream)
        GPU(cuStreamDestroy_v2, stream);
}

TEST(with_a_pool_that_holds_the_shard)
{
    run((struct race){.large_size = 2 * MIB + 4}, sweep_size(3, 16, 100));
}

TEST(on_the_default_stream)
{
    run((struct race){.large_size = MIB, .default_stream = true}, sweep_size(2, 8, 50));
}

TEST(with_a_pool_smaller_than_one_tensor)
{
    run((struct race){.large_size = 6 * MIB, .budget = 4 * MIB}, sweep_size(2, 8, 50));
}

TEST(with_a_shard_of_many_paced_batches)
{
    run((struct race){.large_size = 36 * MIB}, sweep_size(1, 1, 6));
}

TEST(through_spare_memory_that_holds_the_shard)
{
    run((struct race){.large_size = 6 * MIB, .budget = 4 * MIB, .spare_size = 8 * MIB}, sweep_size(2, 6, 50));
}

TEST(through_spare_memory_that_holds_a_part)
{
    run((struct race){.large_size = 10 * MIB, .spare_size = 7 * MIB}, sweep_size(1, 4, 50));
}

TEST(without_pinned_memory)
{
    run((struct race){.large_size = 2 * MIB, .refuse_pinning = true}, sweep_size(1, 4, 24));
}

int main(void)
{
    gpus = gpu_start();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(with_a_pool_that_holds_the_shard),
        cmocka_unit_test(on_the_default_stream),
        cmocka_unit_test(with_a_pool_smaller_than_one_tensor),
        cmocka_unit_test(with_a_shard_of_many_paced_batches),
        cmocka_unit_test(through_spare_memory_that_holds_the_shard),
        cmocka_unit_test(through_spare_memory_that_holds_a_part),
        cmocka_unit_test(without_pinned_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
