/* What a job tells of its progress and its limits. test/cli and test/ranks have the cases that need a server.
 */
#include <string.h>

#include "base/clock.h"
#include "base/size.h"
#include "series/progress.h"
#include "test/support/scene.h"

static int read_slowly(void *user, uint64_t offset, void *data, size_t bytes)
{
    while (offset >= 4 * MIB && !atomic_load((atomic_bool *)user))
        clock_sleep(0.01);
    memset(data, 0, bytes);
    return 0;
}

static void a_save_that_waits_for_its_source_is_limited_by_the_copy(void **state)
{
    struct scene *scene = *state;
    atomic_bool go_on = false;
    scene_launch(scene, 1, S3CKPT_OPTIONS(.threads = 2));
    s3ckpt_io io = S3CKPT_IO_CALLBACKS(.user = &go_on, .read = read_slowly);
    s3ckpt_add_blob(scene->states[0], "zeros", &S3CKPT_BLOB(.io = &io, .length = 8 * MIB));
    s3ckpt_job *job;
    OK(s3ckpt_save(scene->roots[0], 1, scene->states[0], NULL, NULL, &job, &scene->error));

    /* Zeros are never uploaded, and still count. */
    while (s3ckpt_job_progress(job).bytes_done < 4 * MIB || !scene_file(scene, ".s3ckpt/*/progress-*"))
        clock_sleep(0.05);
    assert_int_equal(s3ckpt_job_progress(job).bytes_done, 4 * MIB);
    assert_int_equal(s3ckpt_job_progress(job).bytes_total, 8 * MIB);
    go_on = true;
    OK(s3ckpt_job_wait(job, -1, &scene->error));
    assert_string_equal(s3ckpt_job_report(job)->limited_by, "copy");
    assert_int_equal(s3ckpt_job_progress(job).bytes_done, 8 * MIB);
    s3ckpt_job_free(job);
    scene_launch(scene, 1, S3CKPT_OPTIONS());
    assert_null(scene_file(scene, ".s3ckpt/*/progress-*"));
}

static void notes_that_make_no_sense_are_left_out(void **state)
{
    static const char save[] = "01a3c4f2e9b07d51c8a2e6f0493b7c15-00000002-5be1d07a";
    static const char *const wrong[] = {"3-3-1-8", "0-9999999-1-8", "0-3-1-18446744073709551615",
                                        "0-3-1",   "0-3-1-8x",      "-1-3-1-8"};
    struct scene *scene = *state;
    struct call call = {.error = &scene->error};
    struct store *store;
    OK(store_open(&store, scene->folder, NULL, NULL, &scene->error));
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        OK(store_put_bytes(store, key_format(".s3ckpt/%.32s/progress-%s-%s", save, save, wrong[i]).text, "",
                           0, &call));
    OK(progress_post(store, save, &(struct rank_progress){2, 3, true, 4000, 0.25}, &call));
    s3ckpt_progress found;
    OK(progress_read(store, save, 0, &found, &call));
    assert_int_equal(found.ranks_counted, 1);
    assert_int_equal(found.bytes_done, 1000);
    assert_int_equal(found.slowest_rank, 2);
    assert_int_equal(found.silent_rank, 1);
    store->ops->close(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scene_test(a_save_that_waits_for_its_source_is_limited_by_the_copy),
        scene_test(notes_that_make_no_sense_are_left_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
