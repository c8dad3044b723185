/* What makes a trainer wait, counted by the simulated driver: pinning, the store, the link and the queue. */
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "root.h"
#include "test/support/gpu_model.h"
#include "test/support/gpu_test.h"

static s3ckpt_root *root;
static s3ckpt_state *state;
static CUstream stream;
static char *memory;
static size_t memory_size;
static struct sim_counts before;
static struct buffer warnings;

/* The commit thread holds the log until `gate` opens, which keeps later saves from uploading. */
static atomic_bool gate_closed, at_gate;

static void note(void *user, s3ckpt_log_level level, const char *message)
{
    (void)user;
    if (level == S3CKPT_LOG_WARNING)
        buffer_print(&warnings, "%s\n", message);
    for (; strstr(message, "committed") && gate_closed; clock_sleep(0.001))
        at_gate = true;
}

static void begin(size_t size, uint64_t budget)
{
    gpu.sim_reset(3);
    before = gpu_counts();
    stream = gpu_stream_new();
    memory = gpu_alloc(memory_size = size);
    gpu_fill(memory, size, 1, stream);
    ok(s3ckpt_state_new(&state));
    ok(s3ckpt_open(&root, scratch_root(),
                   &S3CKPT_OPTIONS(.log = note, .memory_budget = budget, .compression = S3CKPT_COMPRESS_OFF),
                   &error));
}

static void add(const char *name, size_t at, size_t size)
{
    ok(s3ckpt_add_tensor(
        state, name,
        &S3CKPT_TENSOR(.data = memory + at, .dtype = S3CKPT_U32, .ndim = 1, .shape = {(int64_t)size / 4})));
}

static void begin_with_one_tensor(size_t size, uint64_t budget)
{
    begin(size, budget);
    add("weights", 0, size);
}

static void end(void)
{
    ok(s3ckpt_close(root, &error));
    s3ckpt_state_free(state);
    gpu_free(memory);
    GPU(cuStreamDestroy_v2, stream);
    scratch_root_remove();
    buffer_free(&warnings);
    assert_driver_clean(before);
}

static s3ckpt_status save(int64_t step, void *spare, uint64_t spare_size, s3ckpt_job **job)
{
    return s3ckpt_save(root, step, state, stream,
                       &S3CKPT_SAVE_OPTIONS(.spare = spare, .spare_size = spare_size), job, &error);
}

static void assert_holds(int64_t step, uint32_t version)
{
    gpu_fill(memory, memory_size, 99, stream);
    ok(s3ckpt_restore(root, step, state, stream, NULL, NULL, &error));
    assert_true(gpu_is_filled(memory, memory_size, version, stream));
}

/* Returns the simulated time that a save and its fence take from the stream, behind a kernel that is running.
 */
static double stall(int64_t step, void *spare, uint64_t spare_size)
{
    gpu_spin(1000, stream);
    double start = gpu.sim_stream_seconds(stream);
    gpu.sim_hold(true);
    ok(save(step, spare, spare_size, NULL));
    ok(s3ckpt_fence(root, stream, &error));
    double seconds = gpu.sim_stream_seconds(stream) - start;
    gpu.sim_hold(false);
    ok(s3ckpt_flush(root, &error));
    return seconds;
}

static void await_pinned(uint64_t bytes)
{
    for (double start = clock_now(); gpu_counts().pinned_bytes < bytes; clock_sleep(0.001))
        assert_true(clock_now() - start < 60);
}

TEST(resume_pins_in_the_background_even_on_a_fresh_run)
{
    int64_t step = 0;
    begin_with_one_tensor(16 * MIB, 0);
    gpu.sim_hold_pinning(true);
    ok(s3ckpt_resume(root, state, stream, &step, &error));
    assert_int_equal(gpu_counts().pins, 0);
    gpu.sim_hold_pinning(false);
    await_pinned(16 * MIB);
    stall(1, NULL, 0);
    assert_int_equal(gpu_counts().pins, 1);
    assert_true(gpu_counts().pin_seconds > 0 && gpu_counts().main_thread_pin_seconds == 0);
    end();
}

TEST(a_reservation_allows_for_state_that_is_still_to_come)
{
    begin(24 * MIB, 0);
    add("weights", 0, 8 * MIB);
    ok(s3ckpt_reserve_ahead(root, state, 16 * MIB, &error));
    add("moments", 8 * MIB, 16 * MIB);
    stall(1, NULL, 0);
    assert_int_equal(gpu_counts().pins, 1);
    end();

    begin_with_one_tensor(MIB, 8 * MIB);
    ok(s3ckpt_reserve_ahead(root, state, UINT64_MAX, &error));
    stall(1, NULL, 0);
    assert_int_equal(gpu_counts().pinned_bytes, 8 * MIB);
    end();
}

TEST(a_reservation_for_host_memory_faults_its_pages_in)
{
    begin(MIB, 0);
    ok(s3ckpt_reserve_ahead(root, state, 4 * MIB, &error));
    pool_settle(root->engine.pool);
    unsigned char resident[4 * MIB / 4096];
    char *block = pool_try(root->engine.pool);
    assert_int_equal(mincore(block, 4 * MIB, resident), 0);
    for (size_t page = 0; page < 4 * MIB / (size_t)getpagesize(); page++)
        assert_true(resident[page] & 1);
    pool_give(root->engine.pool, block);
    assert_int_equal(gpu_counts().pins, 0);
    end();
}

TEST(a_first_save_returns_while_its_buffers_are_being_pinned)
{
    begin_with_one_tensor(8 * MIB, 0);
    gpu.sim_hold_pinning(true);
    ok(save(1, NULL, 0, NULL));
    clock_sleep(0.05);
    assert_int_equal(gpu_counts().copies, 0);
    gpu.sim_hold_pinning(false);
    ok(s3ckpt_flush(root, &error));
    assert_int_equal(gpu_counts().pageable_copies, 0);
    assert_holds(1, 1);
    end();
}

/* After this, saves are captured, but none is uploaded until the gate opens. */
static void stop_the_store(void)
{
    at_gate = false;
    gate_closed = true;
    ok(save(0, NULL, 0, NULL));
    while (!at_gate)
        clock_sleep(0.001);
}

static void save_version(uint32_t version, s3ckpt_job **job)
{
    gpu_fill(memory, memory_size, version, stream);
    ok(save(version, NULL, 0, job));
    ok(s3ckpt_fence(root, stream, &error));
}

static void *open_the_gate_later(void *unused)
{
    clock_sleep(1.5);
    gate_closed = false;
    return unused;
}

TEST(the_pool_grows_for_further_saves_and_a_trainer_that_waits_at_the_budget_is_warned)
{
    s3ckpt_job *jobs[3];
    pthread_t opener;
    begin_with_one_tensor(8 * MIB, 20 * MIB);
    stop_the_store();
    save_version(1, &jobs[0]);
    save_version(2, &jobs[1]);
    assert_int_equal(gpu_counts().pinned_bytes, 16 * MIB);
    assert_int_equal(pthread_create(&opener, NULL, open_the_gate_later, NULL), 0);
    save_version(3, &jobs[2]);
    assert_false(gate_closed);
    pthread_join(opener, NULL);
    ok(s3ckpt_flush(root, &error));

    assert_int_equal(gpu_counts().pinned_bytes, 20 * MIB);
    assert_says(buffer_text(&warnings), "for the store, since the save of 3steps did not fit in the 20 MiB");
    for (uint32_t i = 0; i < 3; i++) {
        const s3ckpt_report *report = s3ckpt_job_report(jobs[i]);
        assert_true(i < 2 ? report->store_wait_seconds == 0 : report->store_wait_seconds >= 1);
        s3ckpt_job_free(jobs[i]);
        assert_holds(i + 1, i + 1);
    }
    end();
}

static double link_seconds(size_t bytes)
{
    return (double)bytes / SIM_PINNED_BYTES_PER_SECOND;
}

/* Each parameter has two moments and a step of four bytes, which PyTorch's allocator aligns to 512. */
static size_t add_fused_adam(int parameters, size_t each)
{
    static const char *const kinds[] = {"exp_avg", "exp_avg_sq", "step", "weight"};
    size_t at = 0;
    for (int i = 0; i < parameters; i++)
        for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
            char name[32];
            text_print(name, sizeof name, "%d/%s", i, kinds[kind]);
            add(name, at, kind == 2 ? 4 : each);
            at += kind == 2 ? 512 : each;
        }
    return at;
}

/* TSan takes long over so many bytes, and sees the same code in test_gpu_race. */
static void skip_under_tsan(void)
{
    if (!sweep_size(0, 1, 1))
        skip();
}

TEST(a_fence_takes_few_operations_and_aligned_copies_at_the_rate_of_the_link)
{
    skip_under_tsan();
    enum { PARAMETERS = 3, TENSORS = 4 * PARAMETERS };
    begin(PARAMETERS * (48 * MIB + 512), 0);
    add_fused_adam(PARAMETERS, 16 * MIB);
    for (int step = 1; step <= 2; step++) {
        gpu.sim_reset((uint64_t)step);
        assert_true(stall(step, NULL, 0) < link_seconds(memory_size) / 0.95);
        /* A copy and a mark for each of the 37 blocks would come to more. Six blocks may be paced. */
        assert_in_range(gpu_counts().operations, TENSORS, TENSORS + 2 * 6 + 12);
        assert_in_range(gpu_counts().misaligned_bytes, 0, 4 * PARAMETERS);
    }
    end();
}

TEST(a_state_of_more_tensors_than_the_queue_holds_is_saved)
{
    begin(400 * (3 * KIB + 512), 0);
    add_fused_adam(400, KIB);
    stall(1, NULL, 0);
    assert_in_range(gpu_counts().full_queue_waits, 1, 1600 - SIM_QUEUE_LIMIT + 8);
    memory_size = 2 * KIB + 4; /* The first gap between tensors begins here. */
    assert_holds(1, 1);
    end();
}

TEST(a_permuted_tensor_crosses_the_link_in_long_rows_both_ways)
{
    enum { N = 200, C = 320, K = 3, COUNT = N * C * K * K };
    const struct {
        s3ckpt_tensor tensor;
        uint64_t most_rows;
    } cases[] = {
        {S3CKPT_TENSOR(.ndim = 4, .shape = {N, C, K, K}, .strides = S3CKPT_DIMS(C * K * K, 1, K * C, C)),
         100},
        {S3CKPT_TENSOR(.ndim = 2, .shape = {N * K * K, C}, .strides = S3CKPT_DIMS(1, N * K * K)), 8 * C},
    };
    uint32_t *stored = malloc(4 * COUNT);
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        begin(4 * COUNT, 0);
        s3ckpt_tensor tensor = cases[c].tensor, plain = tensor;
        tensor.data = memory;
        tensor.dtype = plain.dtype = S3CKPT_U32;
        ok(s3ckpt_add_tensor(state, "kernel", &tensor));
        stall(1, NULL, 0);
        assert_in_range(gpu_counts().rows, 1, cases[c].most_rows);
        assert_holds(1, 1);
        assert_in_range(gpu_counts().rows, 2, 2 * cases[c].most_rows);
        assert_int_equal(gpu_counts().pageable_copies, 0);

        /* A second reader of the same chunks finds them in row-major order. */
        plain.data = stored;
        plain.strides = NULL;
        ok(s3ckpt_add_tensor(state, "kernel", &plain));
        assert_holds(1, 1);
        for (int64_t i = 0; i < COUNT; i++) {
            int64_t at = 0, rest = i;
            for (int d = tensor.ndim - 1; d >= 0; rest /= tensor.shape[d--])
                at += rest % tensor.shape[d] * tensor.strides[d];
            assert_true(stored[i] == FILL_WORD(1, at));
        }
        end();
    }
    free(stored);
}

TEST(a_snapshot_into_spare_memory_holds_the_stream_briefly_and_drains_at_a_pace)
{
    s3ckpt_job *job;
    uint64_t size;
    skip_under_tsan();
    begin_with_one_tensor(64 * MIB, 0);
    ok(s3ckpt_spare_size(root, state, 1, &size, &error));
    assert_int_equal(size, 0);
    ok(s3ckpt_spare_size(root, state, 0, &size, &error));
    assert_int_equal(size, 64 * MIB);
    void *spare = gpu_alloc(size);
    assert_true(stall(1, spare, size) < link_seconds(size) / 20);
    assert_int_equal(gpu_counts().bytes_within_device, size);
    assert_in_range(gpu_counts().most_queued_bytes, 1, 28 * MIB);
    double half = stall(2, spare, size / 2) / link_seconds(size);
    assert_true(half > 0.5 && half < 0.95);

    /* The drain does not hold up the trainer, whose update is a graph that no hook could fence.
     */
    CUgraph graph;
    CUgraphExec update;
    GPU(cuStreamBeginCapture_v2, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    gpu_fill(memory, memory_size, 2, stream);
    GPU(cuStreamEndCapture, stream, &graph);
    GPU(cuGraphInstantiateWithFlags, &update, graph, 0);
    gpu.sim_hold(true);
    ok(save(3, spare, size, &job));
    GPU(cuGraphLaunch, update, stream);
    assert_true(gpu_is_filled(memory, memory_size, 2, stream));
    assert_false(s3ckpt_job_captured(job));
    gpu.sim_hold(false);
    ok(s3ckpt_job_wait(job, -1, &error));
    assert_int_equal(s3ckpt_job_report(job)->spare_bytes, size);
    s3ckpt_job_free(job);
    assert_holds(3, 1);

    /* The control: without the spare memory, the same replay spoils the save. */
    gpu.sim_hold(true);
    ok(save(4, NULL, 0, NULL));
    GPU(cuGraphLaunch, update, stream);
    GPU(cuStreamSynchronize, stream);
    gpu.sim_hold(false);
    ok(s3ckpt_flush(root, &error));
    assert_holds(4, 2);
    assert_int_equal(gpu_counts().device_allocations, 0);
    gpu_free(spare);
    end();
}

static s3ckpt_status confirm(void *refuse, s3ckpt_error *reason)
{
    if (gpu_counts().bytes_to_host < 3 * MIB)
        return S3CKPT_IO_ERROR;
    return refuse ? fail(reason, S3CKPT_INVALID, "100%% changed") : S3CKPT_OK;
}

TEST(a_save_is_confirmed_after_its_copies_and_reports_what_overlapped)
{
    s3ckpt_job *job;
    begin(3 * MIB, 0);
    add("weights", 0, 2 * MIB);
    ok(s3ckpt_add_bytes(state, "statistics", memory + 2 * MIB, MIB, S3CKPT_CAPTURE_NOW));
    ok(s3ckpt_save(root, 1, state, stream, &S3CKPT_SAVE_OPTIONS(.confirm = confirm), &job, &error));
    ok(s3ckpt_job_wait(job, -1, &error));
    assert_int_equal(s3ckpt_job_report(job)->overlapped_bytes, 2 * MIB);
    s3ckpt_job_free(job);

    s3ckpt_save_options refused = S3CKPT_SAVE_OPTIONS(.confirm = confirm, .confirm_user = &refused);
    ok(s3ckpt_save(root, 2, state, stream, &refused, NULL, &error));
    assert_int_equal(s3ckpt_flush(root, &error), S3CKPT_INVALID);
    assert_non_null(strstr(error.message, "2steps failed: 100% changed"));
    assert_int_equal(s3ckpt_restore(root, 2, state, stream, NULL, NULL, &error), S3CKPT_NOT_FOUND);
    end();
}

/* The GPU's context is killed before any of these copies has run, so the memory is never touched. */
TEST(twelve_gigabytes_go_into_spare_memory_in_twelve_simulated_milliseconds)
{
    enum { TENSORS = 3 * 291, EACH = 13 << 20 };
    begin(KIB, 64 * MIB);
    char *shard = gpu_alloc((size_t)TENSORS * EACH), *spare = gpu_alloc((size_t)TENSORS * EACH);
    for (size_t i = 0; i < TENSORS; i++) {
        char name[16];
        text_print(name, sizeof name, "%zu", i);
        ok(s3ckpt_add_bytes(state, name, shard + i * EACH, EACH, 0));
    }
    gpu.sim_hold(true);
    ok(save(1, spare, (size_t)TENSORS * EACH, NULL));
    assert_int_equal((int)(gpu.sim_stream_seconds(stream) * 1e3), 12);
    assert_int_equal(gpu_counts().full_queue_waits, 0);
    gpu.sim_fail(1, SIM_FAIL_STICKY);
    expect(S3CKPT_DEVICE, s3ckpt_flush(root, &error));
    gpu.sim_reset(0);
    gpu_free(shard);
    gpu_free(spare);
    end();
}

TEST(spare_memory_that_cannot_serve_is_refused)
{
    begin(2 * MIB, 0);
    add("weights", 0, MIB);
    expect_message(S3CKPT_INVALID, "GPU memory", save(1, &error, sizeof error, NULL));
    expect_message(S3CKPT_INVALID, "GPU memory", save(1, NULL, MIB, NULL));
    expect_message(S3CKPT_INVALID, "GPU memory", save(1, memory + MIB, 0, NULL));
    expect_message(S3CKPT_INVALID, "out of range", save(1, memory + MIB, UINT64_MAX, NULL));
    expect_message(S3CKPT_INVALID, "run past", save(1, memory + MIB, MIB + 1, NULL));
    expect_message(S3CKPT_INVALID, "\"weights\" lies in the spare", save(1, memory + MIB - 1, MIB, NULL));
    expect(S3CKPT_INVALID, s3ckpt_spare_size(root, state, -1, &(uint64_t){0}, &error));
    assert_int_equal(gpu_counts().copies, 0);
    ok(save(1, memory + MIB, MIB, NULL));
    end();
}

TEST(closing_does_not_wait_for_a_kernel_that_hangs)
{
    begin_with_one_tensor(MIB, 0);
    stall(1, NULL, 0);
    gpu.sim_hang(true);
    ok(s3ckpt_close(root, &error));
    root = NULL;
    assert_int_equal(gpu_counts().registrations, before.registrations + 1);
    gpu.sim_hang(false);
    for (double start = clock_now(); gpu_counts().contexts > before.contexts; clock_sleep(0.001))
        assert_true(clock_now() - start < 60);
    end();
}

/* The simulated GPU is given a list of local processors, and the first touch of a page notes where it ran. */
static char local_cpulist[64];
static cpu_set_t touched_on;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
FILE *__real_fopen(const char *path, const char *mode), *__wrap_fopen(const char *path, const char *mode);
int __real_madvise(void *data, size_t size, int advice), __wrap_madvise(void *data, size_t size, int advice);

FILE *__wrap_fopen(const char *path, const char *mode)
{
    if (*local_cpulist && strcmp(path, "/sys/bus/pci/devices/0000:a0:00.0/local_cpulist") == 0)
        return fmemopen(local_cpulist, strlen(local_cpulist), "r");
    return __real_fopen(path, mode);
}

int __wrap_madvise(void *data, size_t size, int advice)
{
    if (*local_cpulist && advice == MADV_POPULATE_WRITE)
        sched_getaffinity(0, sizeof touched_on, &touched_on);
    return __real_madvise(data, size, advice);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

TEST(pages_are_first_touched_on_the_gpus_own_processors)
{
    cpu_set_t allowed, after;
    size_t last = CPU_SETSIZE;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    while (!CPU_ISSET(--last, &allowed))
        continue;
    struct devices *devices = devices_new();
    char *data = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    text_print(local_cpulist, sizeof local_cpulist, "1000-1001,%zu,1020-99999\n", last);
    ok(device_pin(devices, 0, data, MIB, &error));
    *local_cpulist = '\0';
    assert_true(CPU_COUNT(&touched_on) == 1 && CPU_ISSET(last, &touched_on));
    assert_true(sched_getaffinity(0, sizeof after, &after) == 0 && CPU_EQUAL(&allowed, &after));
    device_unpin(devices, 0, data);
    munmap(data, MIB);
    devices_free(devices);
}

int main(void)
{
    unsetenv("S3CKPT_TEST_GPU");
    gpu_start();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(resume_pins_in_the_background_even_on_a_fresh_run),
        cmocka_unit_test(a_reservation_allows_for_state_that_is_still_to_come),
        cmocka_unit_test(a_reservation_for_host_memory_faults_its_pages_in),
        cmocka_unit_test(a_first_save_returns_while_its_buffers_are_being_pinned),
        cmocka_unit_test(the_pool_grows_for_further_saves_and_a_trainer_that_waits_at_the_budget_is_warned),
        cmocka_unit_test(a_fence_takes_few_operations_and_aligned_copies_at_the_rate_of_the_link),
        cmocka_unit_test(a_state_of_more_tensors_than_the_queue_holds_is_saved),
        cmocka_unit_test(a_permuted_tensor_crosses_the_link_in_long_rows_both_ways),
        cmocka_unit_test(a_snapshot_into_spare_memory_holds_the_stream_briefly_and_drains_at_a_pace),
        cmocka_unit_test(a_save_is_confirmed_after_its_copies_and_reports_what_overlapped),
        cmocka_unit_test(twelve_gigabytes_go_into_spare_memory_in_twelve_simulated_milliseconds),
        cmocka_unit_test(spare_memory_that_cannot_serve_is_refused),
        cmocka_unit_test(closing_does_not_wait_for_a_kernel_that_hangs),
        cmocka_unit_test(pages_are_first_touched_on_the_gpus_own_processors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
