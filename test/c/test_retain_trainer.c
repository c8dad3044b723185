/* Pruning inside a trainer: on its background thread, while the caller's thread prunes and pins too. */
#include "test/support/scene.h"

static void saves_prunes_and_pins_share_a_root(void **state)
{
    enum { PINNED = 3, LAST = 12 };
    struct scene *scene = *state;
    int64_t step;
    scene_launch(scene, 1, S3CKPT_OPTIONS(.policy = &S3CKPT_POLICY(.keep = 2, .grace_seconds = -1)));
    s3ckpt_root *root = scene->roots[0];
    OK(s3ckpt_add_int(scene->states[0], "step", &step));
    for (step = 1; step <= LAST; step++) {
        OK(s3ckpt_save(root, step, scene->states[0], NULL, &S3CKPT_SAVE_OPTIONS(.blocking = step == PINNED),
                       NULL, &scene->error));
        if (step == PINNED)
            OK(s3ckpt_pin(root, step, NULL, &scene->error));
        OK(s3ckpt_prune(root, NULL, false, NULL, &scene->error));
    }
    OK(s3ckpt_flush(root, &scene->error));

    s3ckpt_listing *listing;
    const int64_t kept[] = {PINNED, LAST - 1, LAST};
    OK(s3ckpt_prune(root, NULL, false, NULL, &scene->error));
    OK(s3ckpt_list(root, false, &listing, &scene->error));
    assert_int_equal(s3ckpt_listing_count(listing), 3);
    for (size_t i = 0; i < 3; i++) {
        assert_int_equal(s3ckpt_listing_item(listing, i)->condition, S3CKPT_IS_COMMITTED);
        assert_int_equal(s3ckpt_listing_item(listing, i)->info->step, kept[i]);
    }
    s3ckpt_listing_free(listing);
    OK(s3ckpt_restore(root, PINNED, scene->states[0], NULL, NULL, NULL, &scene->error));
    assert_int_equal(step, PINNED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {scene_test(saves_prunes_and_pins_share_a_root)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
