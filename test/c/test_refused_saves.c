/* A save with nothing in it, and an import that fails on one rank: each fails, and harms no other save. */
#include <stdio.h>
#include <sys/stat.h>

#include "format/keys.h"
#include "test/support/scene.h"

static void a_checkpoint_needs_content_on_some_rank(void **state)
{
    struct scene *scene = *state;
    int64_t value = 7;
    for (int ranks = 1; ranks <= 3; ranks += 2) {
        scene_launch(scene, ranks, S3CKPT_OPTIONS(.policy = &S3CKPT_POLICY(.keep = 1)));
        EXPECT(S3CKPT_INVALID, scene_save(scene, 9, NULL));
        assert_says(scene->error.message, "nothing to save");
        OK(s3ckpt_add_int(scene->states[0], ".s3ckpt/note", &value));
        OK(s3ckpt_add_bytes(scene->states[0], "empty", &value, 0, 0));
        EXPECT(S3CKPT_INVALID, scene_save(scene, 9, NULL));
        EXPECT(S3CKPT_INVALID, scene_save(scene, 9, &S3CKPT_SAVE_OPTIONS(.name = "final")));
        assert_null(scene_file(scene, "*9steps/manifest-*"));
        assert_true(ranks == 1 || scene_file(scene, "1steps/manifest-*"));

        OK(s3ckpt_add_bytes(scene->states[ranks - 1], "own", &value, sizeof value, S3CKPT_PER_RANK));
        OK(scene_save(scene, ranks, NULL));
    }
}

/* Each of two ranks imports its path. Gives the first rank's result, and the second's in *second. */
static s3ckpt_status import_both(struct scene *scene, int64_t step, const char *const paths[2],
                                 s3ckpt_status *second)
{
    s3ckpt_status statuses[2];
    for (int rank = 2; rank--;) {
        s3ckpt_job_free(scene->jobs[rank]);
        statuses[rank] = s3ckpt_import(scene->roots[rank], step, paths[rank], NULL, &scene->jobs[rank], NULL);
    }
    for (int rank = 2; rank--;)
        if (!statuses[rank])
            statuses[rank] = s3ckpt_job_wait(scene->jobs[rank], -1, &scene->error);
    *second = statuses[1];
    return statuses[0];
}

static void one_ranks_failed_import_fails_only_that_save(void **state)
{
    struct scene *scene = *state;
    char *folder = temp_folder_new();
    struct key good = key_format("%s/good", folder), broken = key_format("%s/broken.safetensors", folder),
               missing = key_format("%s/missing", folder), empty = key_format("%s/empty", folder);
    for (int i = 0; i < 2; i++) {
        FILE *file = fopen(i ? good.text : broken.text, "w");
        assert_true(file && fputs("text", file) >= 0 && fclose(file) == 0);
    }
    assert_int_equal(mkdir(empty.text, 0777), 0);
    scene_launch(scene, 2, S3CKPT_OPTIONS(.timeout_seconds = 20));
    const char *const bad[] = {missing.text, broken.text, "", NULL};
    s3ckpt_status first, second;
    for (int turn = 0; turn < 8; turn++) {
        const char *paths[] = {good.text, good.text};
        paths[turn % 2] = bad[turn / 2];
        first = import_both(scene, turn, paths, &second);
        EXPECT(S3CKPT_INVALID, turn % 2 ? first : second);
        assert_int_not_equal(turn % 2 ? second : first, S3CKPT_OK);
        assert_int_equal(scene->error.rank, turn % 2);
        assert_says(scene->error.message, turn < 4 ? bad[turn / 2] : "is empty");

        paths[turn % 2] = empty.text;
        OK(import_both(scene, turn, paths, &second));
        OK(second);
    }
    temp_folder_free(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {scene_test(a_checkpoint_needs_content_on_some_rank),
                                       scene_test(one_ranks_failed_import_fails_only_that_save)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
