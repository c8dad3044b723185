/* What the ranks' states must have in common for a save to commit. */
#include <string.h>

#include "base/size.h"
#include "test/support/scene.h"

static float rows[10 * 4];

static void add_rows(struct scene *scene, int rank, s3ckpt_dtype dtype, int64_t columns, int64_t first,
                     int64_t count)
{
    OK(s3ckpt_add_tensor(scene->states[rank], "w",
                         &S3CKPT_TENSOR(.data = rows, .dtype = dtype, .ndim = 2, .shape = {10, columns},
                                        .offset = S3CKPT_DIMS(first, 0),
                                        .extent = S3CKPT_DIMS(count, columns))));
}

static void refused(struct scene *scene, const char *reason)
{
    EXPECT(S3CKPT_MISMATCH, scene_save(scene, 1, NULL));
    assert_says(scene->error.message, reason);
    assert_null(scene_file(scene, "*/manifest-*"));
}

static void boxes_that_do_not_add_up_fail_every_rank(void **state)
{
    struct scene *scene = *state;
    const struct {
        s3ckpt_dtype dtype;
        int64_t columns, first, count;
        const char *reason;
    } cases[] = {
        {S3CKPT_F32, 4, 6, 4,
         "no rank holds element [5, 0] of \"w\", f32[10, 4]; parts of it came from ranks 0, 2"},
        {S3CKPT_F32, 4, 4, 6, "ranks 0 and 2 both hold element [4, 0] of \"w\""},
        {S3CKPT_F32, 4, 4, 5, "ranks 0 and 2 both hold"}, /* an overlap and a gap of one size */
        {S3CKPT_I32, 4, 5, 5, "\"w\" is f32[10, 4] on rank 0 but i32[10, 4] on rank 2"},
        {S3CKPT_F32, 3, 5, 5, "\"w\" is f32[10, 4] on rank 0 but f32[10, 3] on rank 2"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        scene_launch(scene, 3, S3CKPT_OPTIONS(.coordinator = 1));
        add_rows(scene, 0, S3CKPT_F32, 4, 0, 5);
        add_rows(scene, 2, cases[i].dtype, cases[i].columns, cases[i].first, cases[i].count);
        refused(scene, cases[i].reason);
    }
}

static void an_empty_shard_may_lie_anywhere(void **state)
{
    struct scene *scene = *state;
    scene_launch(scene, 3, S3CKPT_OPTIONS());
    add_rows(scene, 0, S3CKPT_F32, 4, 0, 0);
    add_rows(scene, 1, S3CKPT_F32, 4, 0, 10);
    add_rows(scene, 2, S3CKPT_F32, 4, 12, 0);
    OK(scene_save(scene, 1, NULL));
}

static void ranks_that_disagree_on_the_step_are_told(void **state)
{
    struct scene *scene = *state;
    scene_launch(scene, 2, S3CKPT_OPTIONS());
    scene_add_content(scene);
    for (int rank = 0; rank < 2; rank++)
        OK(s3ckpt_save(scene->roots[rank], 5 + rank, scene->states[rank], NULL, NULL, NULL, &scene->error));
    for (int rank = 0; rank < 2; rank++) {
        EXPECT(S3CKPT_MISMATCH, s3ckpt_flush(scene->roots[rank], &scene->error));
        assert_says(scene->error.message, "6steps, but rank 0 saves");
        assert_int_equal(scene->error.rank, 1);
    }
    OK(scene_save(scene, 7, NULL));
}

static void a_bad_state_fails_every_rank_and_the_next_save_works(void **state)
{
    struct scene *scene = *state;
    scene_launch(scene, 3, S3CKPT_OPTIONS());
    scene_add_content(scene);
    s3ckpt_state_fail(scene->states[1], "the loader is gone");
    EXPECT(S3CKPT_INVALID, scene_save(scene, 1, NULL));
    assert_says(scene->error.message, "failed on rank 1: the loader is gone");
    s3ckpt_state_free(scene->states[1]);
    OK(s3ckpt_state_new(&scene->states[1]));
    OK(scene_save(scene, 1, NULL));
}

static void per_rank_entries_keep_each_copy(void **state)
{
    struct scene *scene = *state;
    char first[] = "one", second[] = "another", read[sizeof second] = "";
    scene_launch(scene, 2, S3CKPT_OPTIONS());
    OK(s3ckpt_add_bytes(scene->states[0], "rng", first, sizeof first, S3CKPT_PER_RANK));
    OK(s3ckpt_add_bytes(scene->states[1], "rng", second, sizeof second, S3CKPT_PER_RANK));
    OK(scene_save(scene, 1, NULL));
    second[0] = '?';
    OK(scene_read(scene, 1));
    assert_string_equal(second, "another");

    scene_launch(scene, 3, S3CKPT_OPTIONS());
    OK(s3ckpt_add_bytes(scene->states[0], "rng", read, sizeof first, S3CKPT_PER_RANK));
    EXPECT(S3CKPT_MISMATCH, scene_read(scene, 0));
    assert_says(scene->error.message, "\"rng\" was saved per rank by 2 ranks, and there are now 3");
    OK(s3ckpt_add_bytes(scene->states[1], "rng", read, sizeof read, S3CKPT_PER_RANK | S3CKPT_OPTIONAL));
    OK(scene_read(scene, 1));
    assert_string_equal(read, "");
    OK(s3ckpt_add_blob(
        scene->states[2], "rng",
        &S3CKPT_BLOB(.data = read, .length = sizeof read, .flags = S3CKPT_FROM_RANK, .from_rank = 1)));
    OK(scene_read(scene, 2));
    assert_string_equal(read, "another");

    s3ckpt_checkpoint *checkpoint;
    const s3ckpt_entry *entry;
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[0], 1, NULL, &scene->error));
    OK(s3ckpt_checkpoint_find_rank(checkpoint, "rng", 1, &entry, &scene->error));
    assert_true(entry->per_rank && entry->bytes == sizeof second && entry->boxes == 2);
    OK(s3ckpt_checkpoint_find_rank(checkpoint, "rng", 2, &entry, &scene->error));
    assert_null(entry);
    s3ckpt_checkpoint_close(checkpoint);
}

static void the_caller_can_bring_the_receipts_together(void **state)
{
    struct scene *scene = *state;
    int64_t extra = 42;
    scene_launch(scene, 2, S3CKPT_OPTIONS());
    add_rows(scene, 0, S3CKPT_F32, 4, 0, 5);
    add_rows(scene, 1, S3CKPT_F32, 4, 5, 5);
    OK(scene_save(scene, 3, &S3CKPT_SAVE_OPTIONS(.upload_only = true)));
    assert_null(scene_file(scene, "*/manifest-*"));

    s3ckpt_state *further;
    OK(s3ckpt_state_new(&further));
    OK(s3ckpt_add_int(further, "extra", &extra));
    const char *receipts[] = {s3ckpt_job_report(scene->jobs[1])->receipt,
                              s3ckpt_job_report(scene->jobs[0])->receipt};
    s3ckpt_save_options options =
        S3CKPT_SAVE_OPTIONS(.blocking = true, .receipts = receipts, .receipt_count = 1);
    EXPECT(S3CKPT_INVALID, s3ckpt_save(scene->roots[0], 3, further, NULL, &options, NULL, &scene->error));
    options.receipt_count = 2;
    EXPECT(S3CKPT_MISMATCH, s3ckpt_save(scene->roots[0], 4, further, NULL, &options, NULL, &scene->error));
    OK(s3ckpt_save(scene->roots[0], 3, further, NULL, &options, NULL, &scene->error));
    s3ckpt_state_free(further);

    extra = 0;
    OK(s3ckpt_add_int(scene->states[1], "extra", &extra));
    OK(scene_read(scene, 1));
    assert_int_equal(extra, 42);
}

static void only_the_last_outcome_stays_of_the_notes(void **state)
{
    struct scene *scene = *state;
    scene_launch(scene, 3, S3CKPT_OPTIONS());
    scene_add_content(scene);
    for (int64_t step = 0; step < 3; step++)
        OK(scene_save(scene, step, NULL));
    assert_says(scene_file(scene, ".s3ckpt/*/save-*"), "save-00000002.outcome");
}

static s3ckpt_status commit_receipts(struct scene *scene, int64_t step, s3ckpt_save_options options)
{
    s3ckpt_state *nothing;
    OK(s3ckpt_state_new(&nothing));
    options.blocking = true;
    options.receipts = (const char *[]){s3ckpt_job_report(scene->jobs[0])->receipt,
                                        s3ckpt_job_report(scene->jobs[1])->receipt};
    s3ckpt_status status = s3ckpt_save(scene->roots[0], step, nothing, NULL, &options, NULL, &scene->error);
    s3ckpt_state_free(nothing);
    return status;
}

static void a_commit_by_one_rank_leaves_the_ranks_in_step(void **state)
{
    struct scene *scene = *state;
    scene_launch(scene, 2, S3CKPT_OPTIONS(.timeout_seconds = 10));
    scene_add_content(scene);
    for (int64_t step = 1; step <= 2; step++) {
        OK(scene_save(scene, step, &S3CKPT_SAVE_OPTIONS(.upload_only = true)));
        EXPECT(S3CKPT_INVALID, commit_receipts(scene, step, S3CKPT_SAVE_OPTIONS(.receipt_count = 1)));
        OK(commit_receipts(scene, step, S3CKPT_SAVE_OPTIONS(.receipt_count = 2)));
    }
    OK(scene_save(scene, 3, NULL));
}

static void a_save_is_committed_only_once(void **state)
{
    struct scene *scene = *state;
    s3ckpt_checkpoint *checkpoint;
    s3ckpt_save_options options =
        S3CKPT_SAVE_OPTIONS(.receipt_count = 2, .if_exists = S3CKPT_REPLACE, .metadata = "{\"first\":1}");
    scene_launch(scene, 2, S3CKPT_OPTIONS());
    scene_add_content(scene);
    OK(scene_save(scene, 1, &S3CKPT_SAVE_OPTIONS(.upload_only = true)));
    OK(commit_receipts(scene, 1, options));
    options.metadata = "{\"second\":1}";
    EXPECT(S3CKPT_MISMATCH, commit_receipts(scene, 1, options));
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[0], 1, NULL, &scene->error));
    assert_says(s3ckpt_checkpoint_info(checkpoint)->metadata, "first");
    OK(s3ckpt_checkpoint_verify(checkpoint, false, NULL, NULL, &scene->error));
    s3ckpt_checkpoint_close(checkpoint);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scene_test(boxes_that_do_not_add_up_fail_every_rank),
        scene_test(an_empty_shard_may_lie_anywhere),
        scene_test(ranks_that_disagree_on_the_step_are_told),
        scene_test(a_bad_state_fails_every_rank_and_the_next_save_works),
        scene_test(per_rank_entries_keep_each_copy),
        scene_test(the_caller_can_bring_the_receipts_together),
        scene_test(only_the_last_outcome_stays_of_the_notes),
        scene_test(a_commit_by_one_rank_leaves_the_ranks_in_step),
        scene_test(a_save_is_committed_only_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
