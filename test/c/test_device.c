/* The CUDA back end under the simulated driver. The first test needs a process that has not loaded it yet. */
#include <dlfcn.h>
#include <sys/mman.h>

#include "device/device.h"
#include "test/support/gpu_test.h"

enum { SIZE = 4096 };

static struct devices *devices;
static char *pinned;
static void *memory;
static CUstream stream;
static struct sim_counts before;

static int located(const void *data, uint64_t size)
{
    int device = 99;
    ok(device_locate(devices, data, size, &device, &error));
    return device;
}

TEST(locating_neither_loads_nor_initialises_the_driver)
{
    devices = devices_new();
    assert_int_equal(located(&error, 8), DEVICE_HOST);
    assert_null(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));

    assert_true(gpu_load());
    assert_int_equal(located(&error, 8), DEVICE_HOST);
    assert_int_equal(gpu_counts().inits, 0);

    char text[128];
    setenv("CUDA_SIM_DEVICES", "0", 1);
    expect_message(S3CKPT_NOT_FOUND, "no GPU", device_describe(text, sizeof text, &error));
    setenv("CUDA_SIM_DEVICES", "2", 1);
    ok(device_describe(text, sizeof text, &error));
    assert_string_equal(text, "CUDA 13.0 driver, 2 GPUs, the first a simulated GPU");

    assert_int_equal(gpu_start(), 2);
    gpu_select(1);
    void *second = gpu_alloc(SIZE);
    assert_int_equal(located(second, SIZE), 1);
    gpu_free(second);
    devices_free(devices);
}

static int set_up(void **fixture)
{
    (void)fixture;
    gpu_start();
    gpu.sim_reset(1);
    before = gpu_counts();
    devices = devices_new();
    memory = gpu_alloc(SIZE);
    stream = gpu_stream_new();
    pinned = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ok(device_pin(devices, 0, pinned, SIZE, &error));
    return 0;
}

static int tear_down(void **fixture)
{
    (void)fixture;
    gpu_select(0);
    gpu_free(memory);
    GPU(cuStreamDestroy_v2, stream);
    device_unpin(devices, 0, pinned);
    munmap(pinned, SIZE);
    devices_free(devices);
    assert_driver_clean(before);
    return 0;
}

static struct device_mark *start_copy(void)
{
    struct device_mark *mark;
    struct transfer transfer = {.to = (uintptr_t)pinned, .from = (uintptr_t)memory, .run = SIZE};
    ok(device_copy(devices, 0, DEVICE_TO_HOST, &transfer, &error));
    ok(device_mark(devices, 0, &mark, &error));
    return mark;
}

/* Whether a copy between two kernels on the stream, ordered as asked, sees the first one's bytes. */
static bool snapshot_holds(uint32_t seed, CUstream trainer, bool follow, bool lead)
{
    gpu.sim_reset(seed);
    gpu_fill(memory, SIZE, 2 * seed, trainer);
    if (follow)
        ok(device_follow(devices, 0, trainer, &error));
    struct device_mark *mark = start_copy();
    if (lead)
        ok(device_lead(devices, 0, trainer, &error));
    gpu_fill(memory, SIZE, 2 * seed + 1, trainer);
    ok(device_wait(devices, mark, 10, &error));
    assert_int_equal(gpu_counts().violations, 0);
    return host_is_filled(pinned, SIZE, 2 * seed);
}

static int spoilt_snapshots(CUstream trainer, bool follow, bool lead)
{
    int spoilt = 0;
    for (uint32_t seed = 1; seed <= 100; seed++)
        spoilt += !snapshot_holds(seed, trainer, follow, lead);
    return spoilt;
}

TEST(a_snapshot_needs_both_waits)
{
    assert_int_equal(spoilt_snapshots(stream, true, true), 0);
    assert_int_equal(spoilt_snapshots(NULL, true, true), 0);
    assert_in_range(spoilt_snapshots(stream, false, true), 10, 100);
    assert_in_range(spoilt_snapshots(stream, true, false), 10, 100);
}

TEST(the_default_stream_of_a_context_that_is_not_primary_is_followed)
{
    CUcontext other = gpu.sim_other_context(0), current;
    GPU(cuCtxSetCurrent, other);
    assert_int_equal(spoilt_snapshots(NULL, true, true), 0);
    GPU(cuCtxGetCurrent, &current);
    assert_ptr_equal(current, other);
}

TEST(a_stream_of_another_gpu_is_refused_until_the_right_one_is_named)
{
    gpu_select(1);
    CUstream foreign = gpu_stream_new();
    expect_message(S3CKPT_INVALID, "s3ckpt_use_stream", device_follow(devices, 0, foreign, &error));
    ok(device_follow(devices, 0, NULL, &error));
    ok(device_use_stream(devices, 0, stream, &error));
    ok(device_follow(devices, 0, foreign, &error));
    expect(S3CKPT_INVALID, device_use_stream(devices, DEVICE_LIMIT, stream, &error));
    GPU(cuStreamDestroy_v2, foreign);
}

TEST(memory_is_told_apart)
{
    void *managed = gpu_alloc_managed(SIZE);
    int device;
    assert_int_equal(located(managed, SIZE), 0);
    assert_int_equal(located((char *)memory + 100, SIZE - 100), 0);
    assert_int_equal(located(pinned, SIZE), DEVICE_HOST);
    const CUresult answers[] = {CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS};
    for (size_t i = 0; i < COUNT_OF(answers); i++) {
        gpu.sim_foreign_result(answers[i]);
        assert_int_equal(located(&device, sizeof device), DEVICE_HOST);
    }
    gpu.sim_adopt(&device, sizeof device, 1);
    assert_int_equal(located(&device, sizeof device), 1);
    gpu.sim_disown(&device);
    assert_int_equal(located(&device, sizeof device), DEVICE_HOST);
    expect_message(S3CKPT_INVALID, "run past", device_locate(devices, memory, SIZE + 1, &device, &error));
    gpu_free(managed);
}

TEST(a_graph_capture_is_refused_and_left_intact)
{
    CUstream blocking;
    CUgraph graph;
    struct device_mark *mark = start_copy();
    GPU(cuStreamCreate, &blocking, 0);
    GPU(cuStreamBeginCapture_v2, blocking, CU_STREAM_CAPTURE_MODE_GLOBAL);
    expect_message(S3CKPT_INVALID, "capturing", device_follow(devices, 0, blocking, &error));
    expect_message(S3CKPT_INVALID, "capturing", device_lead(devices, 0, NULL, &error));
    ok(device_wait(devices, mark, 10, &error));
    GPU(cuStreamEndCapture, blocking, &graph);
    GPU(cuStreamDestroy_v2, blocking);

    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    GPU(cuThreadExchangeStreamCaptureMode, &mode);
    assert_int_equal(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

TEST(waits_for_a_stuck_gpu_end)
{
    gpu.sim_hold(true);
    expect_message(S3CKPT_TIMEOUT, "did not finish", device_wait(devices, start_copy(), 0.02, &error));
    assert_false(device_settle(devices, 0, 0.02));
    gpu.sim_hold(false);
    assert_true(device_settle(devices, 0, 10));
}

TEST(a_dead_context_fails_the_wait_and_counts_as_settled)
{
    gpu.sim_hold(true);
    struct device_mark *mark = start_copy();
    gpu.sim_fail(3, SIM_FAIL_STICKY);
    expect_message(S3CKPT_DEVICE, "CUDA_ERROR_ILLEGAL_ADDRESS", device_wait(devices, mark, 10, &error));
    assert_true(device_settle(devices, 0, 10));
}

TEST(so_does_a_context_that_any_other_sticky_error_killed)
{
    const CUresult results[] = {226, 721, 810, 911};
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        gpu.sim_reset(i);
        gpu.sim_sticky_result(results[i]);
        struct device_mark *mark = start_copy();
        gpu.sim_fail(1, SIM_FAIL_STICKY);
        expect_message(S3CKPT_DEVICE, "restart the process", device_wait(devices, mark, 10, &error));
        assert_true(device_settle(devices, 0, 0));
    }
}

TEST(the_simulator_counts_time_and_bounds_its_queues)
{
    gpu.sim_hold(true);
    double start = gpu.sim_stream_seconds(stream);
    gpu_spin(2, stream);
    ok(device_follow(devices, 0, stream, &error));
    struct transfer rows = {(uintptr_t)pinned, (uintptr_t)memory, 4, 1, {100}, {4}, {8}};
    for (int i = 0; i < SIM_QUEUE_LIMIT + 10; i++)
        ok(device_copy(devices, 0, DEVICE_TO_HOST, &rows, &error));
    ok(device_lead(devices, 0, stream, &error));
    double each = SIM_SECONDS_PER_COPY + 100 * SIM_SECONDS_PER_ROW + 400 / SIM_PINNED_BYTES_PER_SECOND;
    assert_int_equal((int)((gpu.sim_stream_seconds(stream) - start - 2) / each + 0.5), SIM_QUEUE_LIMIT + 10);
    assert_in_range(gpu_counts().full_queue_waits, 10, 12);
}

int main(void)
{
    unsetenv("S3CKPT_TEST_GPU");
#define WITH_GPU(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(locating_neither_loads_nor_initialises_the_driver),
        WITH_GPU(a_snapshot_needs_both_waits),
        WITH_GPU(the_default_stream_of_a_context_that_is_not_primary_is_followed),
        WITH_GPU(a_stream_of_another_gpu_is_refused_until_the_right_one_is_named),
        WITH_GPU(memory_is_told_apart),
        WITH_GPU(a_graph_capture_is_refused_and_left_intact),
        WITH_GPU(waits_for_a_stuck_gpu_end),
        WITH_GPU(a_dead_context_fails_the_wait_and_counts_as_settled),
        WITH_GPU(so_does_a_context_that_any_other_sticky_error_killed),
        WITH_GPU(the_simulator_counts_time_and_bounds_its_queues),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
