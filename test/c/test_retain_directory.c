/* Pruning real saves in a directory: damage that only a reader sees, a wrong clock, and what kills leave. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "root.h"
#include "test/support/scene.h"

#define DAY_SECONDS 86400

static atomic_int_least64_t skew_ms;
static char weights[2][8192];

int64_t __real_clock_wall_ms(void);
int64_t __wrap_clock_wall_ms(void);
int64_t __wrap_clock_wall_ms(void)
{
    return __real_clock_wall_ms() + skew_ms;
}

static void launch(struct scene *scene, int world_size, const s3ckpt_policy *policy)
{
    scene_launch(scene, world_size, S3CKPT_OPTIONS(.policy = policy, .compression = S3CKPT_COMPRESS_OFF));
    for (int rank = 0; rank < world_size; rank++)
        OK(s3ckpt_add_bytes(scene->states[rank], "weights", weights[rank], sizeof weights[rank], 0));
}

static void save(struct scene *scene, int64_t step)
{
    for (int rank = 0; rank < scene->world_size; rank++)
        fill_noise(weights[rank], sizeof weights[rank], (uint64_t)step);
    OK(scene_save(scene, step, NULL));
}

/* Doing it again repairs the file. */
static void flip_byte(struct scene *scene, const char *pattern)
{
    char byte;
    int file = open(scene_file(scene, pattern), O_RDWR | O_CLOEXEC);
    assert_int_equal(pread(file, &byte, 1, 20), 1);
    byte ^= 1;
    assert_int_equal(pwrite(file, &byte, 1, 20), 1);
    close(file);
}

static int64_t fall_back(struct scene *scene)
{
    int64_t step;
    OK(s3ckpt_restore(scene->roots[0], S3CKPT_LATEST, scene->states[0], NULL,
                      &S3CKPT_RESTORE_OPTIONS(.fallback = true), &step, &scene->error));
    return step;
}

static s3ckpt_status verify(struct scene *scene, bool quick)
{
    s3ckpt_checkpoint *checkpoint;
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[0], S3CKPT_LATEST, NULL, &scene->error));
    s3ckpt_status status = s3ckpt_checkpoint_verify(checkpoint, quick, NULL, NULL, &scene->error);
    s3ckpt_checkpoint_close(checkpoint);
    return status;
}

/* By a new process, as a pruning job would. */
static void prune(struct scene *scene, const s3ckpt_policy *policy)
{
    launch(scene, 1, NULL);
    OK(s3ckpt_prune(scene->roots[0], policy, false, NULL, &scene->error));
}

static void a_checkpoint_that_was_fallen_back_from_does_not_count(void **state)
{
    struct scene *scene = *state;
    launch(scene, 1, &S3CKPT_POLICY(.keep = 2));
    save(scene, 900), save(scene, 1000);
    flip_byte(scene, "1000steps/*/data/*");
    assert_int_equal(fall_back(scene), 900);
    EXPECT(S3CKPT_DAMAGED, s3ckpt_resume(scene->roots[0], scene->states[0], NULL, NULL, &scene->error));
    save(scene, 950);
    prune(scene, &S3CKPT_POLICY(.keep = 2));
    assert_non_null(scene_file(scene, "900steps/manifest-*"));

    launch(scene, 1, &S3CKPT_POLICY(.keep = 2));
    save(scene, 1000);
    assert_null(scene_file(scene, "900steps"));
    assert_null(scene_file(scene, "1000steps/damaged-*"));
}

static void every_kind_of_read_tells_pruners_of_damage(void **state)
{
    struct scene *scene = *state;
    for (int way = 0; way < 6; way++) {
        launch(scene, 1, NULL);
        if (!way)
            save(scene, 1);
        save(scene, 2);
        flip_byte(scene, way % 2 ? "2steps/*/index/*" : "2steps/*/data/*");
        EXPECT(S3CKPT_DAMAGED,
               way < 2   ? verify(scene, false)
               : way < 4 ? scene_read(scene, 0)
                         : s3ckpt_resume(scene->roots[0], scene->states[0], NULL, NULL, &scene->error));
        prune(scene, &S3CKPT_POLICY(.keep = 1));
        assert_non_null(scene_file(scene, "1steps/manifest-*"));
        OK(s3ckpt_remove(scene->roots[0], 2, NULL, &scene->error));
        assert_null(scene_file(scene, "2steps"));
    }
}

static void a_repaired_checkpoint_counts_again_after_a_full_verify(void **state)
{
    struct scene *scene = *state;
    launch(scene, 1, NULL);
    save(scene, 1), save(scene, 2);
    flip_byte(scene, "2steps/*/data/*");
    EXPECT(S3CKPT_DAMAGED, verify(scene, false));
    OK(verify(scene, true));
    assert_non_null(scene_file(scene, "2steps/damaged-*"));
    flip_byte(scene, "2steps/*/data/*");
    assert_int_equal(fall_back(scene), 2);
    OK(verify(scene, false));
    prune(scene, &S3CKPT_POLICY(.keep = 1));
    assert_null(scene_file(scene, "1steps"));
}

static void an_object_that_has_not_been_copied_in_yet_is_not_flagged(void **state)
{
    struct scene *scene = *state;
    launch(scene, 1, NULL);
    save(scene, 1);
    assert_int_equal(truncate(scene_file(scene, "1steps/*/data/*"), 100), 0);
    EXPECT(S3CKPT_DAMAGED, scene_read(scene, 0));
    EXPECT(S3CKPT_DAMAGED, verify(scene, false));
    assert_null(scene_file(scene, "1steps/damaged-*"));
}

static s3ckpt_status refuse_put(struct store *store, const char *key, const struct store_body *body,
                                const struct call *call)
{
    (void)store, (void)body;
    return fail(call->error, S3CKPT_IO_ERROR, "%s is refused", key);
}

static void a_flag_that_cannot_be_written_is_remembered_and_written_later(void **state)
{
    struct scene *scene = *state;
    launch(scene, 1, &S3CKPT_POLICY(.keep = 2));
    save(scene, 900), save(scene, 1000);
    flip_byte(scene, "1000steps/*/data/*");
    struct store *store = scene->roots[0]->series.store;
    const struct store_ops *real = store->ops;
    struct store_ops refusing = *real;
    refusing.put = refuse_put;
    store->ops = &refusing;
    assert_int_equal(fall_back(scene), 900);
    store->ops = real;
    assert_null(scene_file(scene, "1000steps/damaged-*"));
    save(scene, 950);
    assert_non_null(scene_file(scene, "900steps/manifest-*"));
    assert_non_null(scene_file(scene, "1000steps/damaged-*"));
}

static void a_wrong_clock_changes_nothing(void **state)
{
    struct scene *scene = *state;
    launch(scene, 1, NULL);
    for (int64_t step = 1; step <= 5; step++)
        save(scene, step);
    assert_int_equal(unlink(scene_file(scene, "5steps/manifest-*")), 0); /* as if it were in flight */
    for (int days = -2; days <= 2; days += 4) {
        skew_ms = INT64_C(1000) * days * DAY_SECONDS;
        prune(scene, &S3CKPT_POLICY(.keep = 1, .keep_within = DAY_SECONDS));
        assert_non_null(scene_file(scene, "3steps/manifest-*"));
        assert_non_null(scene_file(scene, "5steps/*/data/*"));
        launch(scene, 1, NULL);
        OK(s3ckpt_remove(scene->roots[0], days < 0 ? 1 : 2, NULL, &scene->error));
    }
    skew_ms = INT64_C(-2000) * DAY_SECONDS;
    prune(scene, &S3CKPT_POLICY(.keep = 1, .keep_within = 0.001));
    skew_ms = 0;
    assert_null(scene_file(scene, "3steps"));
}

static void a_rewind_is_numbered_by_the_directorys_clock(void **state)
{
    struct scene *scene = *state;
    launch(scene, 1, NULL);
    save(scene, 1);
    skew_ms = INT64_C(2000) * DAY_SECONDS;
    launch(scene, 1, NULL);
    OK(s3ckpt_restore(scene->roots[0], 1, scene->states[0], NULL, &S3CKPT_RESTORE_OPTIONS(.rewind = true),
                      NULL, &scene->error));
    skew_ms = 0;
    const char *claim = strrchr(scene_file(scene, ".s3ckpt/timelines/*"), '/') + 1;
    assert_in_range(strtoll(claim, NULL, 10) / 1000, time(NULL) - 3600, time(NULL) + 3600);
}

/* Makes a folder, if the path ends in "/", or else a file, that has not changed for so many seconds. */
static void leave(struct scene *scene, const char *path, int age)
{
    struct key full = key_format("%s/%s", scene->folder, path);
    for (char *slash = full.text; (slash = strchr(slash + 1, '/'));)
        mkdir(key_format("%.*s", (int)(slash - full.text), full.text).text, 0777);
    close(open(full.text, O_CREAT | O_WRONLY | O_CLOEXEC, 0666));
    struct timespec then = {.tv_sec = time(NULL) - age};
    assert_int_equal(utimensat(AT_FDCWD, full.text, (struct timespec[]){then, then}, 0), 0);
}

static void drafts_and_empty_folders_are_swept(void **state)
{
    struct scene *scene = *state;
    char native[SAVE_ID_SIZE], copied[SAVE_ID_SIZE];
    const char *run = "11111111111111111111111111111111", *draft = ".s3ckpt-draft-0123456789abcdef-";
    launch(scene, 1, NULL);
    save(scene, 9);
    save_id_make(run, 0, scene->folder, "final", native);
    save_id_make(run, 0, "/elsewhere", "2steps", copied);
    leave(scene, key_format("final/%s/data/", native).text, 0);
    leave(scene, key_format("final/%s/index/", native).text, 0);
    leave(scene, key_format("1steps/%sdeleting-%s-00000007", draft, native).text, 7200);
    leave(scene, key_format(NOTES_FOLDER "%s/save-00000001/", run).text, 2 * DAY_SECONDS);
    leave(scene, "3steps/", 2 * DAY_SECONDS);
    /* Others may be about to fill these. */
    leave(scene, key_format("2steps/%s/data/", copied).text, 0);
    leave(scene, "4steps/", 0);
    leave(scene, key_format("5steps/%spin", draft).text, 0);
    /* These are not ours. */
    leave(scene, "logs/", 2 * DAY_SECONDS);
    leave(scene, "9steps/plots/", 2 * DAY_SECONDS);

    prune(scene, &S3CKPT_POLICY(.keep = 1));
    for (const char *const *gone = (const char *[]){"final", "1steps", ".s3ckpt", "3steps", NULL}; *gone;
         gone++)
        assert_null(scene_file(scene, *gone));
    assert_true(scene_file(scene, "2steps") && scene_file(scene, "4steps"));
    prune(scene, &S3CKPT_POLICY(.keep = 1, .grace_seconds = -1));
    assert_false(scene_file(scene, "2steps") || scene_file(scene, "4steps"));
    assert_true(scene_file(scene, "5steps") && scene_file(scene, "logs") &&
                scene_file(scene, "9steps/plots"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scene_test(a_checkpoint_that_was_fallen_back_from_does_not_count),
        scene_test(every_kind_of_read_tells_pruners_of_damage),
        scene_test(a_repaired_checkpoint_counts_again_after_a_full_verify),
        scene_test(an_object_that_has_not_been_copied_in_yet_is_not_flagged),
        scene_test(a_flag_that_cannot_be_written_is_remembered_and_written_later),
        scene_test(a_wrong_clock_changes_nothing),
        scene_test(a_rewind_is_numbered_by_the_directorys_clock),
        scene_test(drafts_and_empty_folders_are_swept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
