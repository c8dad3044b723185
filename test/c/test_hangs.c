/* A rank that hangs is named after the timeout, and one that is only slow is waited for. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/size.h"
#include "test/support/scene.h"

#define TIMEOUT 1.0

static atomic_bool hanging, files_hang;
static atomic_int calls;
static char small[SCENE_RANKS][16];

static void hang(void)
{
    while (hanging)
        clock_sleep(0.01);
}

static int quick_read(void *user, uint64_t offset, void *data, size_t size)
{
    (void)user, (void)offset;
    memset(data, 7, size);
    return 0;
}

static int hung_read(void *user, uint64_t offset, void *data, size_t size)
{
    calls++;
    hang();
    return quick_read(user, offset, data, size);
}

static int hung_write(void *user, uint64_t offset, const void *data, size_t size)
{
    (void)user, (void)offset, (void)data, (void)size;
    hang();
    return 0;
}

/* The calls take turns, so that some of them last longer than the timeout while the rank still moves. */
static int slow_read(void *user, uint64_t offset, void *data, size_t size)
{
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    clock_sleep(TIMEOUT / 4);
    pthread_mutex_unlock(&turn);
    return quick_read(user, offset, data, size);
}

static void hung_progress(void *user, uint64_t done, uint64_t total)
{
    (void)user, (void)done;
    if (total > MIB)
        hang();
}

/* Large reads of files never return, as on a dead mount. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
ssize_t __real_pread(int fd, void *data, size_t size, off_t offset);
ssize_t __wrap_pread(int fd, void *data, size_t size, off_t offset);
ssize_t __wrap_pread(int fd, void *data, size_t size, off_t offset)
{
    if (files_hang && size >= 64 * KIB)
        pause(); /* The library's threads take no signals. */
    return __real_pread(fd, data, size, offset);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

/* Three ranks hold a few bytes each, and the odd one also holds 10 MiB behind callbacks. */
static void launch(struct scene *scene, int odd, s3ckpt_io io, s3ckpt_options options)
{
    hanging = true;
    calls = 0;
    options.timeout_seconds = TIMEOUT;
    options.memory_budget = 32 * MIB;
    scene_launch(scene, 3, options);
    for (int rank = 0; rank < 3; rank++)
        OK(s3ckpt_add_bytes(scene->states[rank], "small", small[rank], sizeof small[rank], S3CKPT_PER_RANK));
    OK(s3ckpt_add_blob(scene->states[odd], "large",
                       &S3CKPT_BLOB(.io = &io, .length = 10 * MIB, .flags = S3CKPT_PER_RANK)));
}

static void names(struct scene *scene, s3ckpt_job *job, int rank)
{
    EXPECT(S3CKPT_TIMEOUT, s3ckpt_job_wait(job, 30, &scene->error));
    assert_int_equal(scene->error.rank, rank);
}

static void start_all(struct scene *scene, int64_t step, s3ckpt_job **jobs)
{
    for (int rank = 0; rank < scene->world_size; rank++)
        OK(s3ckpt_save(scene->roots[rank], step, scene->states[rank], NULL, NULL, &jobs[rank],
                       &scene->error));
}

static void a_hung_read_fails_the_save_on_every_rank(void **state)
{
    struct scene *scene = *state;
    for (int odd = !testing_in_full(); odd < 2; odd++) { /* Rank 0 is the coordinator. */
        launch(scene, odd, S3CKPT_IO_CALLBACKS(.read = hung_read), S3CKPT_OPTIONS(.threads = 2));
        s3ckpt_job *queued[3];
        start_all(scene, 1, scene->jobs);
        /* The odd rank's second save waits for a copy thread, and then reports the first one's failure. */
        for (int i = 1; i <= 3; i++) {
            int rank = (odd + i) % 3;
            EXPECT(rank == odd ? S3CKPT_TIMEOUT : S3CKPT_OK,
                   s3ckpt_save(scene->roots[rank], 2, scene->states[rank], NULL, NULL, &queued[rank],
                               &scene->error));
        }
        OK(s3ckpt_fence(scene->roots[odd], NULL, &scene->error));
        for (int rank = 0; rank < 3; rank++) {
            names(scene, scene->jobs[rank], odd);
            names(scene, queued[rank], odd);
            s3ckpt_job_free(queued[rank]);
        }
        names(scene, scene->jobs[odd], odd);
        assert_says(scene->error.message, "a read of the state's data has not returned");
        assert_non_null(s3ckpt_job_report(scene->jobs[odd]));
        assert_false(s3ckpt_job_captured(scene->jobs[odd]));
        EXPECT(S3CKPT_NOT_FOUND,
               s3ckpt_checkpoint_open(&(s3ckpt_checkpoint *){0}, scene->roots[2], 1, NULL, &scene->error));

        /* When the mount comes back, the failed saves read no more, and the root saves again. */
        hanging = false;
        while (!s3ckpt_job_captured(scene->jobs[odd]))
            clock_sleep(0.01);
        assert_int_equal(calls, 2);
        OK(scene_save(scene, 3 + odd, NULL));
        OK(scene_read(scene, 2));
    }
}

static void a_blocking_save_and_the_close_return(void **state)
{
    struct scene *scene = *state;
    s3ckpt_io io = S3CKPT_IO_CALLBACKS(.read = hung_read);
    hanging = true;
    scene_launch(scene, 1, S3CKPT_OPTIONS(.timeout_seconds = TIMEOUT));
    OK(s3ckpt_add_blob(scene->states[0], "large", &S3CKPT_BLOB(.io = &io, .length = 10 * MIB)));
    for (int step = 1; step <= 2; step++)
        EXPECT(S3CKPT_TIMEOUT, scene_save(scene, step, &S3CKPT_SAVE_OPTIONS(.blocking = true)));
    scene_launch(scene, 0, S3CKPT_OPTIONS());
    hanging = false;
}

static void a_hung_progress_callback_is_named(void **state)
{
    struct scene *scene = *state;
    if (!testing_in_full())
        skip();
    launch(scene, 1, S3CKPT_IO_CALLBACKS(.read = quick_read), S3CKPT_OPTIONS(.progress = hung_progress));
    start_all(scene, 1, scene->jobs);
    names(scene, scene->jobs[0], 1);
    names(scene, scene->jobs[2], 1);
    hanging = false;
    EXPECT(S3CKPT_TIMEOUT, s3ckpt_job_wait(scene->jobs[1], -1, &scene->error));
}

static void a_slow_rank_is_waited_for(void **state)
{
    struct scene *scene = *state;
    launch(scene, 1, S3CKPT_IO_CALLBACKS(.read = slow_read), S3CKPT_OPTIONS(.threads = 8));
    OK(scene_save(scene, 1, NULL));
    assert_true(s3ckpt_job_report(scene->jobs[0])->seconds > 2 * TIMEOUT);
}

struct restorer {
    struct scene *scene;
    int rank;
    pthread_t thread;
    s3ckpt_error error;
};

static void *restore(void *argument)
{
    struct restorer *restorer = argument;
    const struct scene *scene = restorer->scene;
    s3ckpt_resume(scene->roots[restorer->rank], scene->states[restorer->rank], NULL, NULL, &restorer->error);
    return NULL;
}

static void a_hung_write_fails_the_restore_of_the_others(void **state)
{
    struct scene *scene = *state;
    launch(scene, 1, S3CKPT_IO_CALLBACKS(.read = quick_read, .write = hung_write), S3CKPT_OPTIONS());
    OK(scene_save(scene, 1, NULL));
    struct restorer ranks[3];
    for (int rank = 0; rank < 3; rank++) {
        ranks[rank] = (struct restorer){.scene = scene, .rank = rank};
        assert_int_equal(pthread_create(&ranks[rank].thread, NULL, restore, &ranks[rank]), 0);
    }
    pthread_join(ranks[0].thread, NULL);
    pthread_join(ranks[2].thread, NULL);
    hanging = false;
    pthread_join(ranks[1].thread, NULL);
    for (int rank = 0; rank < 3; rank++) {
        assert_int_equal(ranks[rank].error.status, S3CKPT_TIMEOUT);
        assert_int_equal(ranks[rank].error.rank, 1);
    }
}

static void an_import_from_a_dead_mount_returns(void **state)
{
    struct scene *scene = *state;
    char *folder = temp_folder_new(), path[4096];
    text_print(path, sizeof path, "%s/weights", folder);
    int file = creat(path, 0600);
    assert_true(ftruncate(file, MIB) == 0 && close(file) == 0);
    files_hang = true;
    for (int blocking = 0; blocking < 2; blocking++) {
        scene_launch(scene, 1, S3CKPT_OPTIONS(.timeout_seconds = TIMEOUT / 2));
        EXPECT(S3CKPT_TIMEOUT,
               s3ckpt_import(scene->roots[0], 1, path, &S3CKPT_SAVE_OPTIONS(.blocking = blocking), NULL,
                             &scene->error));
    }
    files_hang = false;
    temp_folder_free(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scene_test(a_hung_read_fails_the_save_on_every_rank),
        scene_test(a_blocking_save_and_the_close_return),
        scene_test(a_hung_progress_callback_is_named),
        scene_test(a_slow_rank_is_waited_for),
        scene_test(a_hung_write_fails_the_restore_of_the_others),
        scene_test(an_import_from_a_dead_mount_returns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
