/* A follower against a trainer in the same process, in a directory. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "restore/checkpoint.h"
#include "restore/mirror.h"
#include "test/support/gpu.h"
#include "test/support/scene.h"

enum { ROWS = 1500, COLUMNS = 1024, FROZEN = 300000 };

static uint16_t weights[ROWS][COLUMNS], frozen[FROZEN], copy[ROWS][COLUMNS], frozen_copy[FROZEN];
static int64_t step, step_copy;
static s3ckpt_root *reader;
static s3ckpt_state *wanted;
static s3ckpt_follower *follower;

static void add_box(s3ckpt_state *state, void *data, int64_t row, int64_t rows, int64_t column,
                    int64_t columns)
{
    s3ckpt_add_tensor(state, "weights",
                      &S3CKPT_TENSOR(.data = (uint16_t *)data + row * COLUMNS + column, .dtype = S3CKPT_BF16,
                                     .ndim = 2, .shape = {ROWS, COLUMNS}, .offset = S3CKPT_DIMS(row, column),
                                     .extent = S3CKPT_DIMS(rows, columns),
                                     .strides = S3CKPT_DIMS(COLUMNS, 1)));
}

static void add_rest(s3ckpt_state *state, void *data, int64_t *number)
{
    s3ckpt_add_tensor(state, "frozen",
                      &S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_BF16, .ndim = 1, .shape = {FROZEN}));
    s3ckpt_add_int(state, "step", number);
}

static void launch_trainer(struct scene *scene, int ranks, s3ckpt_options options)
{
    scene_launch(scene, ranks, options);
    for (int rank = 0; rank < ranks; rank++)
        add_box(scene->states[rank], weights, rank * ROWS / ranks, ROWS / ranks, 0, COLUMNS);
    add_rest(scene->states[0], frozen, &step);
}

static void train_and_save(struct scene *scene, const s3ckpt_save_options *options)
{
    static size_t turn;
    for (size_t i = turn++ % 97; i < (size_t)ROWS * COLUMNS; i += 97)
        weights[i / COLUMNS][i % COLUMNS]++;
    OK(scene_save(scene, ++step, options));
}

static void open_follower(struct scene *scene, s3ckpt_follow_options options)
{
    options.poll_seconds = 0.001;
    OK(s3ckpt_open(&reader, scene->folder, NULL, &scene->error));
    OK(s3ckpt_follower_open(&follower, reader, wanted, &options, &scene->error));
}

static void follow_whole(struct scene *scene)
{
    add_box(wanted, copy, 0, ROWS, 0, COLUMNS);
    add_rest(wanted, frozen_copy, &step_copy);
    open_follower(scene, S3CKPT_FOLLOW_OPTIONS());
}

static int begin(void **state)
{
    fill_noise(weights, sizeof weights, 1);
    fill_noise(frozen, sizeof frozen, 2);
    memset(copy, 0, sizeof copy);
    step = step_copy = 0;
    return scene_open(state) || s3ckpt_state_new(&wanted);
}

static int end(void **state)
{
    s3ckpt_follower_close(follower);
    s3ckpt_close(reader, NULL);
    s3ckpt_state_free(wanted);
    return scene_close(state);
}

/* Returns the checkpoint, which must be the trainer's last. */
static s3ckpt_checkpoint *fetch(struct scene *scene)
{
    s3ckpt_checkpoint *checkpoint;
    OK(s3ckpt_follower_fetch(follower, 60, &checkpoint, &scene->error));
    assert_non_null(checkpoint);
    assert_int_equal(s3ckpt_checkpoint_info(checkpoint)->step, step);
    return checkpoint;
}

/* Returns the bytes fetched. */
static uint64_t catch_up(struct scene *scene)
{
    fetch(scene);
    OK(s3ckpt_follower_apply(follower, NULL, &scene->error));
    assert_int_equal(step_copy, step);
    assert_false(memcmp(copy, weights, sizeof weights) || memcmp(frozen_copy, frozen, sizeof frozen));
    return s3ckpt_follower_report(follower)->stored_bytes;
}

static void assert_no_news(struct scene *scene)
{
    s3ckpt_checkpoint *checkpoint;
    OK(s3ckpt_follower_fetch(follower, 0.005, &checkpoint, &scene->error));
    assert_null(checkpoint);
}

#define SMALL (sizeof weights / 50)

static void it_fetches_only_what_differs_and_may_skip_steps(void **state)
{
    struct scene *scene = *state;
    launch_trainer(scene, 2, S3CKPT_OPTIONS(.incremental = true, .keep = 1));
    follow_whole(scene);
    assert_no_news(scene);
    EXPECT(S3CKPT_INVALID, s3ckpt_follower_apply(follower, NULL, &scene->error));
    train_and_save(scene, NULL);
    assert_true(catch_up(scene) >= sizeof weights + sizeof frozen);
    assert_true(s3ckpt_follower_changed(follower, "frozen"));
    assert_no_news(scene);
    train_and_save(scene, NULL);
    assert_in_range(catch_up(scene), 1, SMALL);
    assert_true(s3ckpt_follower_changed(follower, "weights") && !s3ckpt_follower_changed(follower, "frozen"));
    for (int i = 0; i < 3; i++)
        train_and_save(scene, NULL);
    assert_in_range(catch_up(scene), 1, 3 * SMALL);
    /* These outlast a chain, and the pruning of its base. */
    for (int i = 0; i < 16; i++) {
        train_and_save(scene, NULL);
        assert_true(catch_up(scene) < sizeof weights + SMALL);
    }
}

static void fetching_changes_nothing_and_applying_needs_no_store(void **state)
{
    struct scene *scene = *state;
    launch_trainer(scene, 1, S3CKPT_OPTIONS(.incremental = true));
    follow_whole(scene);
    train_and_save(scene, NULL);
    fetch(scene);
    assert_true(!step_copy && !copy[0][0] && !copy[ROWS - 1][COLUMNS - 1]);
    OK(s3ckpt_remove(scene->roots[0], 1, NULL, &scene->error));
    OK(s3ckpt_follower_apply(follower, NULL, &scene->error));
    assert_false(memcmp(copy, weights, sizeof weights));
}

static void columns_on_a_gpu_follow_rows(void **state)
{
    struct scene *scene = *state;
    assert_true(gpu_start() > 0);
    void *device = gpu_alloc(sizeof copy);
    gpu_write(device, copy, sizeof copy, NULL);
    launch_trainer(scene, 3, S3CKPT_OPTIONS(.incremental = true));
    add_box(wanted, device, 100, 1200, 256, 256);
    add_box(wanted, device, 100, 1200, 512, 3);
    open_follower(scene, S3CKPT_FOLLOW_OPTIONS(.mirror_folder = scene->folder));
    for (int i = 0; i < 3; i++) {
        train_and_save(scene, NULL);
        fetch(scene);
        OK(s3ckpt_follower_apply(follower, NULL, &scene->error));
        assert_true(!i || s3ckpt_follower_report(follower)->stored_bytes < SMALL);
        gpu_read(copy, device, sizeof copy, NULL);
        for (size_t row = 100; row < 1300; row++)
            assert_false(memcmp(&copy[row][256], &weights[row][256], 259 * sizeof **copy) || copy[row][255] ||
                         copy[row][515]);
    }
    assert_null(scene_file(scene, ".s3ckpt-mirror*"));
    gpu_free(device);
}

static void it_never_drifts(void **state)
{
    struct scene *scene = *state;
    launch_trainer(scene, 1, S3CKPT_OPTIONS(.incremental = true));
    follow_whole(scene);
    train_and_save(scene, NULL);
    catch_up(scene);
    copy[7][7]++;
    frozen_copy[7]++;
    train_and_save(scene, NULL);
    assert_in_range(catch_up(scene), 1, SMALL);

    train_and_save(scene, NULL);
    const struct mirror *mirror = fetch(scene)->mirror;
    FOR_EACH (struct mirror_slot, slot, mirror->slots)
        if (slot->raw)
            slot->raw[0] ^= 1;
    train_and_save(scene, NULL);
    assert_true(catch_up(scene) >= sizeof weights + sizeof frozen);
    train_and_save(scene, NULL);
    assert_in_range(catch_up(scene), 1, SMALL);
}

static void it_follows_a_rewind_a_replacement_a_removal_and_new_ranks(void **state)
{
    struct scene *scene = *state;
    launch_trainer(scene, 2, S3CKPT_OPTIONS(.incremental = true));
    follow_whole(scene);
    for (int i = 0; i < 5; i++)
        train_and_save(scene, NULL);
    catch_up(scene);
    launch_trainer(scene, 3, S3CKPT_OPTIONS());
    step = 1;
    train_and_save(scene, &S3CKPT_SAVE_OPTIONS(.rewind = true, .if_exists = S3CKPT_REPLACE));
    catch_up(scene);
    assert_no_news(scene);
    step--;
    train_and_save(scene, &S3CKPT_SAVE_OPTIONS(.if_exists = S3CKPT_REPLACE));
    catch_up(scene);
    assert_true(s3ckpt_follower_changed(follower, "weights") && !s3ckpt_follower_changed(follower, "frozen"));
    OK(scene_save(scene, step = 9, NULL));
    catch_up(scene);
    OK(s3ckpt_remove(scene->roots[0], 9, NULL, &scene->error));
    step = 2;
    catch_up(scene);
}

static void a_damaged_checkpoint_is_passed_over(void **state)
{
    struct scene *scene = *state;
    s3ckpt_checkpoint *checkpoint;
    launch_trainer(scene, 2, S3CKPT_OPTIONS(.incremental = true));
    follow_whole(scene);
    train_and_save(scene, NULL);
    catch_up(scene);
    train_and_save(scene, NULL);
    FILE *file = fopen(scene_file(scene, "2steps/*/data/00001-*"), "r+");
    assert_true(file && fputs("this is no difference", file) >= 0 && !fclose(file));
    EXPECT(S3CKPT_IN_PROGRESS, s3ckpt_follower_fetch(follower, 0, &checkpoint, &scene->error));
    assert_says(scene->error.message, "fails its checksum");
    EXPECT(S3CKPT_INVALID, s3ckpt_follower_apply(follower, NULL, &scene->error));
    assert_int_equal(step_copy, 1);
    assert_no_news(scene);
    train_and_save(scene, NULL);
    catch_up(scene);
}

static s3ckpt_status prune_it_once(void *user, s3ckpt_checkpoint *checkpoint, s3ckpt_state *state,
                                   s3ckpt_error *error)
{
    (void)error;
    if (s3ckpt_checkpoint_info(checkpoint)->step == 1)
        train_and_save(user, NULL);
    add_box(state, copy, 0, ROWS, 0, COLUMNS);
    add_rest(state, frozen_copy, &step_copy);
    return S3CKPT_OK;
}

static void a_checkpoint_that_is_pruned_meanwhile_gives_way(void **state)
{
    struct scene *scene = *state;
    launch_trainer(scene, 1, S3CKPT_OPTIONS(.keep = 1));
    open_follower(scene, S3CKPT_FOLLOW_OPTIONS(.prepare = prune_it_once, .user = scene));
    train_and_save(scene, NULL);
    catch_up(scene);
    assert_int_equal(step, 2);
}

static void what_cannot_work_is_refused(void **state)
{
    struct scene *scene = *state;
    s3ckpt_checkpoint *checkpoint;
    s3ckpt_follower *other;
    launch_trainer(scene, 1, S3CKPT_OPTIONS());
    train_and_save(scene, NULL);
    open_follower(scene, S3CKPT_FOLLOW_OPTIONS(.prefix = "model/"));
    EXPECT(S3CKPT_MISMATCH, s3ckpt_follower_fetch(follower, -1, &checkpoint, &scene->error));
    assert_says(scene->error.message, "no tensor whose name starts with \"model/\"");
    EXPECT(S3CKPT_INVALID, s3ckpt_follower_open(&other, reader, NULL, NULL, &scene->error));
    EXPECT(S3CKPT_INVALID, s3ckpt_follower_open(&other, reader, wanted,
                                                &S3CKPT_FOLLOW_OPTIONS(.poll_seconds = -1), &scene->error));
    EXPECT(S3CKPT_INVALID, s3ckpt_follower_open(
                               &other, reader, wanted,
                               &S3CKPT_FOLLOW_OPTIONS(.mirror_folder = scene_file(scene, "1steps/manifest*")),
                               &scene->error));
}

#define follow_test(function) cmocka_unit_test_setup_teardown(function, begin, end)

int main(void)
{
    const struct CMUnitTest tests[] = {
        follow_test(it_fetches_only_what_differs_and_may_skip_steps),
        follow_test(fetching_changes_nothing_and_applying_needs_no_store),
        follow_test(columns_on_a_gpu_follow_rows),
        follow_test(it_never_drifts),
        follow_test(it_follows_a_rewind_a_replacement_a_removal_and_new_ranks),
        follow_test(a_damaged_checkpoint_is_passed_over),
        follow_test(a_checkpoint_that_is_pruned_meanwhile_gives_way),
        follow_test(what_cannot_work_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
