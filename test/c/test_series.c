/* Which checkpoint a step, a name or "the latest" means, through replacing, rewinding and falling back. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "format/keys.h"
#include "test/support/scene.h"

static int64_t content;

static void launch(struct scene *scene, s3ckpt_options options)
{
    scene_launch(scene, 1, options);
    OK(s3ckpt_add_int(scene->states[0], "content", &content));
}

static s3ckpt_status save(struct scene *scene, int64_t step, int64_t value,
                          const s3ckpt_save_options *options)
{
    content = value;
    return scene_save(scene, step, options);
}

static s3ckpt_status restore(struct scene *scene, int64_t step, const s3ckpt_restore_options *options)
{
    content = -1;
    return s3ckpt_restore(scene->roots[0], step, scene->states[0], NULL, options, NULL, &scene->error);
}

static void relaunch_finds(struct scene *scene, int64_t wanted_step, int64_t value)
{
    int64_t step = -7;
    launch(scene, S3CKPT_OPTIONS());
    OK(s3ckpt_resume(scene->roots[0], scene->states[0], NULL, &step, &scene->error));
    assert_int_equal(step, wanted_step);
    assert_int_equal(content, value);
}

static void save_hundreds(struct scene *scene, int64_t first, int64_t last, int64_t offset)
{
    for (int64_t step = first; step <= last; step += 100)
        OK(save(scene, step, step + offset, NULL));
}

static void spoil(struct scene *scene, const char *pattern)
{
    const char *path = scene_file(scene, pattern);
    assert_non_null(path);
    FILE *file = fopen(path, "r+");
    assert_true(file && fputc('~', file) == '~' && fclose(file) == 0);
}

static void an_empty_root_resumes_with_nothing_changed(void **state)
{
    struct scene *scene = *state;
    content = 3;
    relaunch_finds(scene, -7, 3);
    EXPECT(S3CKPT_NOT_FOUND, restore(scene, S3CKPT_LATEST, NULL));
    OK(save(scene, 9900, 1, NULL));
    OK(save(scene, 10000, 2, NULL));
    EXPECT(S3CKPT_NOT_FOUND, restore(scene, 5, NULL));
    relaunch_finds(scene, 10000, 2);
}

static void an_existing_step_is_refused_skipped_or_replaced(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    OK(save(scene, 5, 1, NULL));
    EXPECT(S3CKPT_EXISTS, save(scene, 5, 2, NULL));
    assert_says(scene->error.message, "5steps already exists");
    OK(save(scene, 5, 3, &S3CKPT_SAVE_OPTIONS(.if_exists = S3CKPT_SKIP)));
    assert_true(s3ckpt_job_report(scene->jobs[0])->skipped);
    assert_null(scene_file(scene, "5steps/*-0000000[12]-*"));
    relaunch_finds(scene, 5, 1);
    OK(save(scene, 5, 4, &S3CKPT_SAVE_OPTIONS(.if_exists = S3CKPT_REPLACE)));
    assert_null(scene_file(scene, "5steps/manifest-1-*"));
    relaunch_finds(scene, 5, 4);
    OK(s3ckpt_pin(scene->roots[0], 5, NULL, &scene->error));
    EXPECT(S3CKPT_DENIED, save(scene, 5, 5, &S3CKPT_SAVE_OPTIONS(.if_exists = S3CKPT_REPLACE)));
    relaunch_finds(scene, 5, 4);
}

static void all_ranks_skip_together(void **state)
{
    struct scene *scene = *state;
    scene_launch(scene, 3, S3CKPT_OPTIONS());
    scene_add_content(scene);
    OK(scene_save(scene, 5, NULL));
    OK(scene_save(scene, 5, &S3CKPT_SAVE_OPTIONS(.if_exists = S3CKPT_SKIP)));
    for (int rank = 0; rank < 3; rank++)
        assert_true(s3ckpt_job_report(scene->jobs[rank])->skipped);
}

static void a_named_checkpoint_is_outside_the_series(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS(.keep = 1));
    OK(save(scene, 99, 7, &S3CKPT_SAVE_OPTIONS(.name = "final")));
    EXPECT(S3CKPT_INVALID, save(scene, S3CKPT_NO_STEP, 7, &S3CKPT_SAVE_OPTIONS(.name = "3steps")));
    EXPECT(S3CKPT_INVALID, save(scene, S3CKPT_NO_STEP, 7, &S3CKPT_SAVE_OPTIONS(.name = "../up")));
    save_hundreds(scene, 0, 200, 0);
    relaunch_finds(scene, 200, 200);
    OK(restore(scene, 0, &S3CKPT_RESTORE_OPTIONS(.name = "final")));
    assert_true(content == 7 && s3ckpt_restore_report(scene->roots[0])->step == 99);
}

static void a_copy_under_a_higher_step_is_not_the_latest(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    save_hundreds(scene, 100, 200, 0);
    assert_int_equal(rename(scene_file(scene, "100steps"), key_format("%s/900steps", scene->folder).text), 0);
    relaunch_finds(scene, 200, 200);
    EXPECT(S3CKPT_NOT_FOUND, restore(scene, 900, NULL));
    OK(restore(scene, 0, &S3CKPT_RESTORE_OPTIONS(.name = "900steps")));
    assert_int_equal(content, 100);
}

static void a_rollback_makes_the_new_steps_the_latest(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    save_hundreds(scene, 500, 1100, 0);
    launch(scene, S3CKPT_OPTIONS());
    OK(restore(scene, 500, &S3CKPT_RESTORE_OPTIONS(.rewind = true)));
    save_hundreds(scene, 600, 700, 1);
    relaunch_finds(scene, 700, 701);
    save_hundreds(scene, 800, 800, 1);
    EXPECT(S3CKPT_EXISTS, save(scene, 800, 0, NULL));
    launch(scene, S3CKPT_OPTIONS()); /* without a restore, it joins the highest timeline */
    save_hundreds(scene, 900, 900, 1);
    relaunch_finds(scene, 900, 901);
}

static void going_back_without_rewind_warns(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    save_hundreds(scene, 500, 700, 0);
    assert_string_equal(s3ckpt_job_report(scene->jobs[0])->warnings, "");
    OK(restore(scene, 500, NULL));
    EXPECT(S3CKPT_EXISTS, save(scene, 600, 0, NULL));
    OK(save(scene, 550, 0, NULL));
    assert_says(s3ckpt_job_report(scene->jobs[0])->warnings, "550steps is saved behind 700steps");
    relaunch_finds(scene, 700, 700);
}

static void falling_back_is_opt_in_and_trains_through_the_damage(void **state)
{
    struct scene *scene = *state;
    const char *victims[] = {"1100steps/manifest-*", "1100steps/*/catalog-*", "1100steps/*/index/*",
                             "1100steps/*/data/*"};
    launch(scene, S3CKPT_OPTIONS());
    save_hundreds(scene, 1000, 1100, 0);
    for (int64_t i = 0; i < 7; i++) {
        if (i < 4)
            spoil(scene, victims[i]);
        else
            assert_int_equal(unlink(scene_file(scene, victims[i - 3])), 0);
        launch(scene, S3CKPT_OPTIONS());
        int64_t step = 0;
        EXPECT(S3CKPT_DAMAGED, s3ckpt_resume(scene->roots[0], scene->states[0], NULL, &step, &scene->error));
        assert_says(scene->error.message, "1100steps");
        OK(restore(scene, S3CKPT_LATEST, &S3CKPT_RESTORE_OPTIONS(.fallback = true)));
        assert_int_equal(content, 1000);
        assert_says(s3ckpt_restore_report(scene->roots[0])->warnings, "falling back to 1000steps");
        OK(save(scene, 1100, i, NULL));
        relaunch_finds(scene, 1100, i);
    }
}

static void falling_back_passes_over_abandoned_steps(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    save_hundreds(scene, 500, 800, 0);
    OK(save(scene, 600, 601, &S3CKPT_SAVE_OPTIONS(.rewind = true)));
    spoil(scene, "600steps/*/data/*");
    OK(restore(scene, S3CKPT_LATEST, &S3CKPT_RESTORE_OPTIONS(.fallback = true)));
    assert_int_equal(content, 500);
    spoil(scene, "500steps/*/data/*");
    EXPECT(S3CKPT_DAMAGED, restore(scene, S3CKPT_LATEST, &S3CKPT_RESTORE_OPTIONS(.fallback = true)));
    assert_says(scene->error.message, "no older checkpoint");
}

static void a_reader_is_told_of_pruning(void **state)
{
    struct scene *scene = *state;
    s3ckpt_checkpoint *checkpoint;
    launch(scene, S3CKPT_OPTIONS(.keep = 1));
    OK(save(scene, 1, 1, NULL));
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[0], S3CKPT_LATEST, NULL, &scene->error));
    OK(save(scene, 2, 2, NULL));
    EXPECT(S3CKPT_PRUNED, s3ckpt_checkpoint_read(checkpoint, scene->states[0], NULL, &scene->error));
    EXPECT(S3CKPT_PRUNED, s3ckpt_checkpoint_verify(checkpoint, true, NULL, NULL, &scene->error));
    s3ckpt_checkpoint_close(checkpoint);
}

static void a_launch_that_starts_over_cannot_replace_what_a_rewind_built_on(void **state)
{
    struct scene *scene = *state;
    launch(scene, S3CKPT_OPTIONS());
    save_hundreds(scene, 100, 300, 0);
    OK(save(scene, 200, 201, &S3CKPT_SAVE_OPTIONS(.rewind = true)));
    EXPECT(S3CKPT_EXISTS, save(scene, 100, 0, NULL));
    launch(scene, S3CKPT_OPTIONS());
    EXPECT(S3CKPT_EXISTS, save(scene, 100, 0, NULL));
    OK(restore(scene, 100, NULL));
    assert_int_equal(content, 100);
}

static void falling_back_leaves_nothing_of_the_damaged_checkpoint_behind(void **state)
{
    struct scene *scene = *state;
    char average[8] = "1100";
    launch(scene, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_OFF));
    save_hundreds(scene, 1000, 1000, 0);
    OK(s3ckpt_add_bytes(scene->states[0], "average", average, sizeof average, S3CKPT_OPTIONAL));
    save_hundreds(scene, 1100, 1100, 0);
    spoil(scene, "1100steps/*/data/*");
    EXPECT(S3CKPT_MISMATCH, restore(scene, S3CKPT_LATEST, &S3CKPT_RESTORE_OPTIONS(.fallback = true)));
    assert_says(scene->error.message, "\"average\"");

    /* Damage that is found before anything is written does no such harm. */
    spoil(scene, "1100steps/*/index/*");
    average[0] = '=';
    OK(restore(scene, S3CKPT_LATEST, &S3CKPT_RESTORE_OPTIONS(.fallback = true)));
    assert_true(content == 1000 && average[0] == '=');
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scene_test(an_empty_root_resumes_with_nothing_changed),
        scene_test(an_existing_step_is_refused_skipped_or_replaced),
        scene_test(all_ranks_skip_together),
        scene_test(a_named_checkpoint_is_outside_the_series),
        scene_test(a_copy_under_a_higher_step_is_not_the_latest),
        scene_test(a_rollback_makes_the_new_steps_the_latest),
        scene_test(going_back_without_rewind_warns),
        scene_test(falling_back_is_opt_in_and_trains_through_the_damage),
        scene_test(falling_back_passes_over_abandoned_steps),
        scene_test(a_reader_is_told_of_pruning),
        scene_test(a_launch_that_starts_over_cannot_replace_what_a_rewind_built_on),
        scene_test(falling_back_leaves_nothing_of_the_damaged_checkpoint_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
