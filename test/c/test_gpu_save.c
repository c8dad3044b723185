/* What a save costs the trainer, and how it fails, through the public API and the simulated driver. */
#include <unistd.h>

#include "base/clock.h"
#include "test/support/gpu_model.h"
#include "test/support/gpu_test.h"

#define SPARE_SIZE (2 * MIB)

static struct model model;
static s3ckpt_root *root;
static const char *url;
static struct sim_counts before;
static struct buffer warnings;
static void *spare;
static int did_without_spare;

static void note(void *user, s3ckpt_log_level level, const char *message)
{
    (void)user;
    if (level == S3CKPT_LOG_WARNING)
        buffer_print(&warnings, "%s\n", message);
}

static void begin(size_t large_size, int tiny_count, double timeout)
{
    gpu.sim_reset(7);
    before = gpu_counts();
    model_new(&model, 2, large_size, tiny_count, gpu_stream_new());
    model_set(&model, 1);
    url = scratch_root();
    ok(model_open(&model, &root, url, &S3CKPT_OPTIONS(.log = note, .timeout_seconds = timeout), &error));
}

static void end(void)
{
    ok(s3ckpt_close(root, &error));
    GPU(cuStreamDestroy_v2, model.stream);
    model_free(&model);
    scratch_root_remove();
    buffer_free(&warnings);
    assert_driver_clean(before);
}

static s3ckpt_status save(int64_t step, s3ckpt_job **job)
{
    return s3ckpt_save(root, step, model.state, model.stream,
                       &S3CKPT_SAVE_OPTIONS(.spare = spare, .spare_size = spare ? SPARE_SIZE : 0), job,
                       &error);
}

static s3ckpt_status restore(int64_t step)
{
    return s3ckpt_restore(root, step, model.state, model.stream, NULL, NULL, &error);
}

static void assert_holds(int64_t step, uint32_t version)
{
    model_set(&model, 99);
    ok(restore(step));
    assert_int_equal(model_first_wrong(&model, version, 99), PART_COUNT);
}

TEST(save_and_fence_return_while_the_gpu_is_busy_and_copies_are_paced)
{
    s3ckpt_job *job;
    begin(100 * MIB, 10, 20);
    gpu.sim_hold(true);
    ok(save(1, &job));
    clock_sleep(0.1);
    assert_in_range(gpu_counts().most_queued_bytes, 1, 33 * MIB);

    ok(s3ckpt_fence(root, model.stream, &error));
    assert_in_range(gpu_counts().bytes_to_host, 100 * MIB, 101 * MIB);
    assert_in_range(gpu_counts().copies, 10, 40);
    assert_false(s3ckpt_job_captured(job));
    model_set(&model, 2);
    assert_int_equal(model_first_wrong(&model, 2, 2), PART_COUNT);

    gpu.sim_hold(false);
    ok(s3ckpt_job_wait(job, -1, &error));
    assert_true(s3ckpt_job_captured(job));
    s3ckpt_job_free(job);
    assert_holds(1, 1);
    assert_int_equal(gpu_counts().pageable_copies, 0);
    end();
}

TEST(the_pool_is_pinned_once_and_ahead_of_time)
{
    begin(20 * MIB, 10, 0);
    ok(s3ckpt_reserve(root, model.state, &error));
    struct sim_counts reserved = gpu_counts();
    assert_in_range(reserved.pinned_bytes, 20 * MIB, 64 * MIB);
    for (int step = 1; step <= 3; step++) {
        ok(save(step, NULL));
        ok(s3ckpt_flush(root, &error));
    }
    assert_int_equal(gpu_counts().pins, reserved.pins);
    assert_holds(3, 1);
    assert_int_equal(gpu_counts().pageable_copies, 0);
    end();
}

TEST(a_failure_to_pin_is_reported_and_only_costs_speed)
{
    begin(MIB, 10, 0);
    gpu.sim_refuse_pinning(true);
    ok(save(1, NULL));
    ok(s3ckpt_flush(root, &error));
    assert_holds(1, 1);
    assert_non_null(strstr(buffer_text(&warnings), "CUDA_ERROR_OUT_OF_MEMORY"));
    end();
}

TEST(many_tiny_tensors_take_little_pinned_memory)
{
    begin(MIB, 20000, 0);
    ok(save(1, NULL));
    ok(s3ckpt_flush(root, &error));
    assert_in_range(gpu_counts().pinned_bytes, 1, 64 * MIB);
    assert_holds(1, 1);
    end();
}

TEST(a_capturing_stream_is_refused_and_a_save_in_flight_spoils_no_capture)
{
    CUgraph graph;
    begin(MIB, 10, 0);
    GPU(cuStreamBeginCapture_v2, model.stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    expect_message(S3CKPT_INVALID, "capturing", save(1, NULL));
    GPU(cuStreamEndCapture, model.stream, &graph);

    gpu.sim_hold(true);
    ok(save(2, NULL));
    GPU(cuStreamBeginCapture_v2, model.stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    gpu.sim_hold(false);
    ok(s3ckpt_flush(root, &error));
    GPU(cuStreamEndCapture, model.stream, &graph);
    assert_holds(2, 1);
    end();
}

TEST(a_stuck_gpu_times_out_and_the_pool_serves_again_once_it_recovers)
{
    begin(3 * MIB, 10, 0.2);
    gpu.sim_hold(true);
    ok(save(1, NULL));
    expect_message(S3CKPT_TIMEOUT, "GPU", s3ckpt_flush(root, &error));
    expect(S3CKPT_NOT_FOUND, restore(1));
    gpu.sim_hold(false);
    model_set(&model, 2);
    uint64_t pins = gpu_counts().pins;
    ok(save(2, NULL));
    ok(s3ckpt_flush(root, &error));
    assert_int_equal(gpu_counts().pins, pins);
    assert_holds(2, 2);
    end();
}

TEST(a_stuck_gpu_times_out_without_pinned_memory_too)
{
    begin(MIB, 10, 0.2);
    gpu.sim_refuse_pinning(true);
    gpu.sim_hold(true);
    ok(save(1, NULL));
    expect_message(S3CKPT_TIMEOUT, "GPU", s3ckpt_flush(root, &error));
    assert_int_equal(gpu_counts().pageable_copies, 0);
    gpu.sim_hold(false);

    ok(save(1, NULL));
    ok(s3ckpt_flush(root, &error));
    uint64_t copies = gpu_counts().pageable_copies;
    gpu.sim_hold(true);
    model_set(&model, 2);
    expect_message(S3CKPT_TIMEOUT, "GPU", restore(1));
    assert_int_equal(gpu_counts().pageable_copies, copies);
    gpu.sim_hold(false);
    end();
}

TEST(a_cancelled_save_lets_go_of_the_state_only_once_its_copies_have_ended)
{
    s3ckpt_job *job;
    begin(3 * MIB, 10, 20);
    gpu.sim_hold(true);
    ok(save(1, &job));
    ok(s3ckpt_fence(root, model.stream, &error));
    s3ckpt_job_cancel(job);
    clock_sleep(0.1);
    assert_false(s3ckpt_job_captured(job));
    gpu.sim_hold(false);
    expect(S3CKPT_CANCELLED, s3ckpt_job_wait(job, -1, &error));
    assert_true(s3ckpt_job_captured(job));
    s3ckpt_job_free(job);
    end();
}

TEST(a_restore_waits_for_a_snapshot_that_was_never_fenced)
{
    begin(40 * MIB, 10, 0);
    ok(save(1, NULL));
    ok(s3ckpt_flush(root, &error));
    model_set(&model, 2);
    ok(save(2, NULL));
    ok(restore(1));
    ok(s3ckpt_flush(root, &error));
    assert_holds(2, 2);
    end();
}

/* A driver failure must be reported as one, by whichever call. */
static bool passed(s3ckpt_status status)
{
    if (status != S3CKPT_OK)
        expect_message(S3CKPT_DEVICE, "simulated failure", status);
    return status == S3CKPT_OK;
}

/* Returns whether the run got as far as the nth call. The checkpoint is there exactly if the save says so. */
static bool save_with_fault(uint64_t nth, enum sim_fault fault)
{
    s3ckpt_job *job = NULL;
    begin(MIB + 4, 2, 20);
    gpu.sim_reset(nth);
    gpu.sim_fail(nth, fault);
    bool saved = passed(save(1, &job));
    model_forward(&model, 2);
    if (spare ? saved : passed(s3ckpt_fence(root, model.stream, &error)))
        model_update(&model, 2);
    saved = job && passed(s3ckpt_job_wait(job, -1, &error)) && saved;
    s3ckpt_job_free(job);
    passed(s3ckpt_close(root, &error));
    struct sim_counts counts = gpu_counts();
    assert_int_equal(counts.violations, 0);
    assert_true(saved || counts.failed);
    did_without_spare += saved && strstr(buffer_text(&warnings), "could not go to the spare memory");

    gpu.sim_reset(nth);
    ok(model_open(&model, &root, url, NULL, &error));
    if (saved)
        assert_holds(1, 1);
    else
        expect(S3CKPT_NOT_FOUND, restore(1));
    end();
    return counts.failed;
}

static bool restore_with_fault(uint64_t nth, enum sim_fault fault)
{
    gpu.sim_reset(nth);
    model_set(&model, 99);
    struct sim_counts opening = gpu_counts();
    s3ckpt_root *reader;
    ok(model_open(&model, &reader, url, &S3CKPT_OPTIONS(.timeout_seconds = 20), &error));
    gpu.sim_fail(nth, fault);
    bool restored = passed(s3ckpt_restore(reader, 1, model.state, model.stream, NULL, NULL, &error));
    struct sim_counts counts = gpu_counts();
    assert_int_equal(counts.violations, 0);
    gpu.sim_reset(nth);
    if (restored)
        assert_int_equal(model_first_wrong(&model, 1, 99), PART_COUNT);
    else if (fault == SIM_FAIL_ONCE)
        ok(s3ckpt_restore(reader, 1, model.state, model.stream, NULL, NULL, &error));
    ok(s3ckpt_close(reader, &error));
    assert_driver_clean(opening);
    return counts.failed;
}

static void sweep(bool (*attempt)(uint64_t nth, enum sim_fault fault), uint32_t stride)
{
    uint64_t nth = 1;
    for (; attempt(nth, SIM_FAIL_ONCE); nth += stride)
        if (nth % sweep_size(11, 5, 1) == 0)
            attempt(nth, SIM_FAIL_STICKY);
    assert_in_range(nth, 80, 2000);
}

TEST(any_driver_call_of_a_save_may_fail)
{
    sweep(save_with_fault, 1);
}

TEST(any_driver_call_of_a_save_through_spare_memory_may_fail)
{
    spare = gpu_alloc(SPARE_SIZE);
    sweep(save_with_fault, sweep_size(13, 3, 1));
    assert_true(did_without_spare > 0);
    gpu_free(spare);
    spare = NULL;
}

TEST(any_driver_call_of_a_restore_may_fail)
{
    begin(MIB + 4, 2, 0);
    ok(save(1, NULL));
    ok(s3ckpt_flush(root, &error));
    sweep(restore_with_fault, 1);
    end();
}

int main(void)
{
    unsetenv("S3CKPT_TEST_GPU");
    gpu_start();
    gpu_select(1);
    gpu_select(0);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(save_and_fence_return_while_the_gpu_is_busy_and_copies_are_paced),
        cmocka_unit_test(the_pool_is_pinned_once_and_ahead_of_time),
        cmocka_unit_test(a_failure_to_pin_is_reported_and_only_costs_speed),
        cmocka_unit_test(many_tiny_tensors_take_little_pinned_memory),
        cmocka_unit_test(a_capturing_stream_is_refused_and_a_save_in_flight_spoils_no_capture),
        cmocka_unit_test(a_stuck_gpu_times_out_and_the_pool_serves_again_once_it_recovers),
        cmocka_unit_test(a_stuck_gpu_times_out_without_pinned_memory_too),
        cmocka_unit_test(a_cancelled_save_lets_go_of_the_state_only_once_its_copies_have_ended),
        cmocka_unit_test(a_restore_waits_for_a_snapshot_that_was_never_fenced),
        cmocka_unit_test(any_driver_call_of_a_save_may_fail),
        cmocka_unit_test(any_driver_call_of_a_save_through_spare_memory_may_fail),
        cmocka_unit_test(any_driver_call_of_a_restore_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
