/* A save's life on one rank: the snapshot, the pool, waiting, cancelling and reporting. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/size.h"
#include "root.h"
#include "test/support/scene.h"

static unsigned char data[24 << 20], expected[sizeof data];

static void launch(struct scene *scene, s3ckpt_options options)
{
    scene_launch(scene, 1, options);
    fill_noise(data, sizeof data, 1);
    OK(s3ckpt_add_bytes(scene->states[0], "data", data, sizeof data, 0));
}

static s3ckpt_status start(struct scene *scene, int64_t step, const s3ckpt_save_options *options,
                           s3ckpt_job **job)
{
    return s3ckpt_save(scene->roots[0], step, scene->states[0], NULL, options, job, &scene->error);
}

static void holds(struct scene *scene, int64_t step, uint64_t seed)
{
    OK(s3ckpt_restore(scene->roots[0], step, scene->states[0], NULL, NULL, NULL, &scene->error));
    fill_noise(expected, sizeof expected, seed);
    assert_true(memcmp(data, expected, sizeof data) == 0);
}

/* A store whose parts hang, until they are cancelled, while `stalling` is set. */
static struct store_ops stalled_ops;
static s3ckpt_status (*real_part)(struct store_upload *, uint32_t, const struct store_body *,
                                  const struct call *);
static atomic_bool stalling;
static atomic_int stalled_parts;

static s3ckpt_status stalled_part(struct store_upload *upload, uint32_t number, const struct store_body *body,
                                  const struct call *call)
{
    if (!atomic_load(&stalling))
        return real_part(upload, number, body, call);
    stalled_parts++;
    return cancel_sleep(call->cancel, 600, call->error);
}

static void stall(struct scene *scene)
{
    struct store *store = scene->roots[0]->series.store;
    stalled_ops = *store->ops;
    real_part = stalled_ops.upload_part;
    stalled_ops.upload_part = stalled_part;
    store->ops = &stalled_ops;
    stalled_parts = 0;
    stalling = true;
}

static void host_memory_may_change_once_save_returns(void **state)
{
    struct scene *scene = *state;
    const uint64_t budgets[] = {4 * MIB, 16 * MIB, 0};
    for (size_t i = 0; i < COUNT_OF(budgets); i++) {
        launch(scene, S3CKPT_OPTIONS(.memory_budget = budgets[i]));
        for (uint64_t seed = 10 * i; seed < 10 * i + 2; seed++) {
            fill_noise(data, sizeof data, seed);
            OK(start(scene, (int64_t)seed, NULL, NULL));
        }
        memset(data, 0, sizeof data);
        holds(scene, (int64_t)(10 * i), 10 * i);
        holds(scene, S3CKPT_LATEST, 10 * i + 1);
    }
}

static void data_that_compresses_to_nothing_streams_through_a_small_pool(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS(.memory_budget = 8 * MIB, .compression = S3CKPT_COMPRESS_ON));
    memset(data, 7, sizeof data / 2);
    memset(data + sizeof data / 2, 0, sizeof data / 2);
    memcpy(expected, data, sizeof data);
    OK(scene_save(scene, 1, NULL));
    assert_in_range(s3ckpt_job_report(scene->jobs[0])->stored_bytes, 1, sizeof data / 100);
    memset(data, 1, sizeof data);
    OK(scene_read(scene, 0));
    assert_true(memcmp(data, expected, sizeof data) == 0);
}

static void a_cancelled_save_leaves_nothing(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    stall(scene);
    OK(start(scene, 1, NULL, &scene->jobs[0]));
    EXPECT(S3CKPT_IN_PROGRESS, s3ckpt_job_wait(scene->jobs[0], 0.06, &scene->error));
    assert_true(s3ckpt_job_captured(scene->jobs[0]) && !s3ckpt_job_done(scene->jobs[0]) &&
                !s3ckpt_job_report(scene->jobs[0]));
    s3ckpt_job_cancel(scene->jobs[0]);
    OK(s3ckpt_flush(scene->roots[0], &scene->error));
    EXPECT(S3CKPT_CANCELLED, s3ckpt_job_wait(scene->jobs[0], -1, &scene->error));
    assert_null(scene_file(scene, "*"));
}

static void an_urgent_save_supersedes_the_one_in_flight(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS(.memory_budget = sizeof data + MIB));
    stall(scene);
    OK(start(scene, 1, NULL, &scene->jobs[0]));
    while (!stalled_parts)
        usleep(1000);
    stalling = false;
    fill_noise(data, sizeof data, 2);
    OK(start(scene, 2, &S3CKPT_SAVE_OPTIONS(.urgent = true, .blocking = true), NULL));
    EXPECT(S3CKPT_CANCELLED, s3ckpt_job_wait(scene->jobs[0], 0, &scene->error));
    holds(scene, S3CKPT_LATEST, 2);
}

static void a_failure_nobody_waited_for_surfaces_once(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    stall(scene);
    OK(start(scene, 1, &S3CKPT_SAVE_OPTIONS(.deadline_seconds = 2), &scene->jobs[0]));
    while (!s3ckpt_job_done(scene->jobs[0]))
        usleep(1000);
    stalling = false;
    EXPECT(S3CKPT_TIMEOUT, start(scene, 2, NULL, NULL));
    assert_says(scene->error.message, "save of 1steps failed: the deadline passed");
    OK(s3ckpt_flush(scene->roots[0], &scene->error));
    holds(scene, 2, 1);

    OK(start(scene, 2, NULL, NULL));
    EXPECT(S3CKPT_EXISTS, s3ckpt_close(scene->roots[0], &scene->error));
    scene->roots[0] = NULL;
}

static bool once_stalled(void *user)
{
    (void)user;
    return stalled_parts > 0;
}

static void an_interrupt_ends_a_blocking_save(void **state)
{
    struct scene *scene = *state;
    stalled_parts = 0;
    launch(scene, S3CKPT_OPTIONS(.interrupted = once_stalled));
    stall(scene);
    EXPECT(S3CKPT_CANCELLED, start(scene, 1, &S3CKPT_SAVE_OPTIONS(.blocking = true), NULL));
    assert_null(scene_file(scene, "*"));
}

struct heard {
    uint64_t done, total;
    int commits;
    bool fell;
};

static void hear_progress(void *user, uint64_t done, uint64_t total)
{
    struct heard *heard = user;
    heard->fell |= done < heard->done || done > total;
    heard->done = done;
    heard->total = total;
}

static void hear_log(void *user, s3ckpt_log_level level, const char *message)
{
    ((struct heard *)user)->commits += level == S3CKPT_LOG_INFO && strstr(message, "committed");
}

static void saves_and_restores_report(void **state)
{
    struct scene *scene = *state;
    static struct heard heard;
    launch(scene, S3CKPT_OPTIONS(.user = &heard, .progress = hear_progress, .log = hear_log));
    OK(scene_save(scene, 8, &S3CKPT_SAVE_OPTIONS(.metadata = "{\"loss\": 1.5}")));
    const s3ckpt_report *report = s3ckpt_job_report(scene->jobs[0]);
    assert_string_equal(report->name, "8steps");
    assert_true(report->bytes == sizeof data && report->stored_bytes == sizeof data && !report->retries);
    assert_true(report->copy_seconds > 0 && report->copy_seconds <= report->transfer_seconds &&
                report->commit_seconds > 0);
    assert_true(report->blocked_seconds > 0 && report->ranks.max > 0 && report->ranks.max <= report->seconds);
    assert_true(heard.done == sizeof data && heard.total == sizeof data && heard.commits == 1);

    heard.done = 0;
    holds(scene, 8, 1);
    report = s3ckpt_restore_report(scene->roots[0]);
    assert_true(report->step == 8 && report->bytes == sizeof data && report->stored_bytes == sizeof data);
    assert_true(report->metadata_bytes > 0 && report->ranks.min > 0 && heard.done == sizeof data &&
                !heard.fell);
    EXPECT(S3CKPT_INVALID, start(scene, 9, &S3CKPT_SAVE_OPTIONS(.metadata = "[1]"), NULL));
}

static int fail_to_read(void *user, uint64_t offset, void *to, size_t bytes)
{
    (void)user;
    memset(to, 1, bytes);
    return offset < 9 * MIB ? 0 : EIO;
}

static void a_failed_read_callback_fails_the_save(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    OK(s3ckpt_add_blob(scene->states[0], "file",
                       &S3CKPT_BLOB(.io = &S3CKPT_IO_CALLBACKS(.read = fail_to_read), .length = 20 * MIB)));
    EXPECT(S3CKPT_IO_ERROR, scene_save(scene, 1, NULL));
    assert_says(scene->error.message, "\"file\": cannot read it");
    assert_null(scene_file(scene, "*"));
}

static void a_forked_child_does_no_harm(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    OK(start(scene, 1, NULL, &scene->jobs[0]));
    pid_t child = fork();
    if (!child) {
        bool refused = start(scene, 2, NULL, NULL) == S3CKPT_INVALID &&
                       s3ckpt_job_wait(scene->jobs[0], -1, NULL) == S3CKPT_INVALID;
        _exit(refused && s3ckpt_close(scene->roots[0], NULL) == S3CKPT_OK ? 0 : 1);
    }
    int status = -1;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
    holds(scene, 1, 1);
}

static void every_inherited_object_refuses_work(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    OK(scene_save(scene, 1, NULL));
    s3ckpt_root *root = scene->roots[0];
    s3ckpt_job *job = scene->jobs[0];
    s3ckpt_checkpoint *checkpoint;
    OK(s3ckpt_checkpoint_open(&checkpoint, root, 1, NULL, &scene->error));
    pid_t child = fork();
    if (!child) {
        const s3ckpt_state *memory = scene->states[0];
        const s3ckpt_status statuses[] = {
            s3ckpt_use_stream(root, 0, NULL, NULL),
            s3ckpt_fence(root, NULL, NULL),
            s3ckpt_reserve(root, memory, NULL),
            s3ckpt_flush(root, NULL),
            s3ckpt_any_rank(root, false, &(bool){0}, NULL),
            s3ckpt_resume(root, memory, NULL, NULL, NULL),
            s3ckpt_checkpoint_open(&(s3ckpt_checkpoint *){0}, root, 1, NULL, NULL),
            s3ckpt_list(root, true, &(s3ckpt_listing *){0}, NULL),
            s3ckpt_prune(root, &S3CKPT_POLICY(.keep = 1), false, NULL, NULL),
            s3ckpt_pin(root, 1, NULL, NULL),
            s3ckpt_unpin(root, 1, NULL, NULL),
            s3ckpt_remove(root, 1, NULL, NULL),
            s3ckpt_import(root, 2, __FILE__, NULL, NULL, NULL),
            s3ckpt_checkpoint_find_rank(checkpoint, "x", 0, &(const s3ckpt_entry *){0}, NULL),
            s3ckpt_checkpoint_read(checkpoint, memory, NULL, NULL),
            s3ckpt_checkpoint_verify(checkpoint, true, NULL, NULL, NULL),
            s3ckpt_checkpoint_norms(checkpoint, NULL, 0, NULL, NULL),
            s3ckpt_export(checkpoint, scene->folder, NULL, NULL),
            s3ckpt_job_wait(job, 0, NULL),
        };
        for (size_t i = 0; i < COUNT_OF(statuses); i++)
            if (statuses[i] != S3CKPT_INVALID)
                _exit((int)i + 2);
        s3ckpt_job_cancel(job);
        s3ckpt_job_free(job);
        s3ckpt_checkpoint_close(checkpoint);
        _exit(s3ckpt_job_done(job) && !s3ckpt_job_report(job) && s3ckpt_checkpoint_info(checkpoint)->step == 1
                  ? 0
                  : 1);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    s3ckpt_checkpoint_close(checkpoint);
}

/* Untouched pages read as zeros and take no memory, and zeros take no storage. */
static void a_tensor_may_pass_4_gib(void **state)
{
    struct scene *scene = *state;
#ifdef __SANITIZE_THREAD__ /* its shadow of 4 GiB would be resident */
    skip();
#endif
    const int64_t rows = 4100, columns = 1 << 20, kept = 6;
    size_t size = (size_t)(rows * columns), tail = (size_t)(kept * columns);
    char *huge = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(huge != MAP_FAILED);
    fill_noise(huge + size - tail, tail, 5);
    scene_launch(scene, 1, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_ON));
    s3ckpt_tensor tensor =
        S3CKPT_TENSOR(.data = huge, .dtype = S3CKPT_U8, .ndim = 2, .shape = {rows, columns});
    OK(s3ckpt_add_tensor(scene->states[0], "huge", &tensor));
    OK(scene_save(scene, 1, &S3CKPT_SAVE_OPTIONS(.blocking = true)));
    assert_int_equal(s3ckpt_job_report(scene->jobs[0])->bytes, size);

    scene_launch(scene, 1, S3CKPT_OPTIONS());
    tensor.data = data;
    tensor.flat = S3CKPT_RANGE((int64_t)(size - sizeof data), sizeof data);
    OK(s3ckpt_add_tensor(scene->states[0], "huge", &tensor));
    OK(scene_read(scene, 0));
    assert_true(memcmp(data, huge + tensor.flat->start, sizeof data) == 0);
    munmap(huge, size);
}

static bool is_set(void *flag)
{
    return *(bool *)flag;
}

static void an_interrupt_ends_a_save_that_is_queued_behind_a_stuck_one(void **state)
{
    struct scene *scene = *state;
    static bool interrupting;
    launch(scene, S3CKPT_OPTIONS(.interrupted = is_set, .user = &interrupting));
    stall(scene);
    OK(start(scene, 1, &S3CKPT_SAVE_OPTIONS(.deadline_seconds = 20), &scene->jobs[0]));
    interrupting = true;
    EXPECT(S3CKPT_CANCELLED, start(scene, 2, &S3CKPT_SAVE_OPTIONS(.blocking = true), NULL));
    EXPECT(S3CKPT_CANCELLED, s3ckpt_job_wait(scene->jobs[0], 0, &scene->error));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scene_test(host_memory_may_change_once_save_returns),
        scene_test(data_that_compresses_to_nothing_streams_through_a_small_pool),
        scene_test(a_cancelled_save_leaves_nothing),
        scene_test(an_urgent_save_supersedes_the_one_in_flight),
        scene_test(a_failure_nobody_waited_for_surfaces_once),
        scene_test(an_interrupt_ends_a_blocking_save),
        scene_test(saves_and_restores_report),
        scene_test(a_failed_read_callback_fails_the_save),
        scene_test(a_forked_child_does_no_harm),
        scene_test(every_inherited_object_refuses_work),
        scene_test(a_tensor_may_pass_4_gib),
        scene_test(an_interrupt_ends_a_save_that_is_queued_behind_a_stuck_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
