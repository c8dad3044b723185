/*
 * One tensor in very many boxes. Work that grew with the square of their number would take a quarter of an
 * hour for each of these reads, so it is enough that they end.
 */
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/random.h"
#include "format/box_tree.h"
#include "test/support/scene.h"

enum { SIDE = 1280, TILE = 4, TILES = SIDE / TILE, ELEMENTS = SIDE * SIDE };

static uint32_t saved[ELEMENTS], restored[ELEMENTS];

static struct box random_box(int ndim, uint64_t *seed)
{
    struct box box = {0};
    for (int d = 0; d < ndim; d++) {
        box.offset[d] = (int64_t)(hash_mix(++*seed) % 30);
        box.extent[d] = (int64_t)(hash_mix(++*seed) % 9);
    }
    return box;
}

static void the_tree_finds_what_a_look_at_every_box_finds(void **state)
{
    (void)state;
    struct box boxes[100], common;
    uint64_t seed = 0;
    for (size_t count = 0; count < COUNT_OF(boxes); count++) {
        struct box_tree tree = {.ndim = (int)(count % 4)};
        for (size_t i = 0; i < count; i++) {
            boxes[i] = random_box(tree.ndim, &seed);
            assert_true(box_tree_add(&tree, &boxes[i], i));
        }
        assert_true(box_tree_build(&tree));
        for (int round = 0; round < 50; round++) {
            struct box wanted = random_box(tree.ndim, &seed);
            int times[COUNT_OF(boxes)] = {0};
            for (size_t i = 0, hits = box_tree_search(&tree, &wanted); i < hits; i++)
                times[tree.found[i]]++;
            for (size_t i = 0; i < count; i++)
                assert_int_equal(times[i], box_intersect(tree.ndim, &boxes[i], &wanted, &common));
        }
        box_tree_free(&tree);
    }
}

/* In no order, so that nothing can rely on neighbours being added together. */
static void add_tiles(s3ckpt_state *state, uint32_t *matrix, int replica, int replicas)
{
    for (int64_t i = 0; i < (int64_t)TILES * TILES; i++) {
        int64_t tile = i * 7919 % ((int64_t)TILES * TILES),
                offset[] = {tile / TILES * TILE, tile % TILES * TILE};
        s3ckpt_add_tensor(state, "w",
                          &S3CKPT_TENSOR(.data = matrix + offset[0] * SIDE + offset[1], .dtype = S3CKPT_U32,
                                         .ndim = 2, .shape = {SIDE, SIDE}, .offset = offset,
                                         .extent = S3CKPT_DIMS(TILE, TILE), .strides = S3CKPT_DIMS(SIDE, 1),
                                         .replica = replica, .replicas = replicas));
    }
}

static void add_whole(s3ckpt_state *state, uint32_t *matrix)
{
    s3ckpt_add_tensor(state, "w",
                      &S3CKPT_TENSOR(.data = matrix, .dtype = S3CKPT_U32, .ndim = 2, .shape = {SIDE, SIDE}));
}

static void reads_back(struct scene *scene, int rank)
{
    memset(restored, 0xff, sizeof restored);
    OK(scene_read(scene, rank));
    assert_true(memcmp(restored, saved, sizeof saved) == 0);
}

/* Rank 1's replica of one tile differs, so it reads its own copy of every tile. */
static void many_boxes_are_saved_compared_restored_verified_and_exported(void **state)
{
    struct scene *scene = *state;
    fill_noise(saved, sizeof saved, 1);
    memcpy(restored, saved, sizeof saved);
    saved[12345]++;
    scene_launch(scene, 2, S3CKPT_OPTIONS(.compression = S3CKPT_COMPRESS_OFF));
    add_tiles(scene->states[0], restored, 0, 2);
    add_tiles(scene->states[1], saved, 1, 2);
    OK(scene_save(scene, 1, NULL));

    scene_launch(scene, 2, S3CKPT_OPTIONS());
    add_tiles(scene->states[1], restored, 1, 2);
    reads_back(scene, 1);
    saved[12345]--;
    add_whole(scene->states[0], restored);
    reads_back(scene, 0);

    s3ckpt_checkpoint *checkpoint;
    char *folder = temp_folder_new();
    OK(s3ckpt_checkpoint_open(&checkpoint, scene->roots[0], 1, NULL, &scene->error));
    OK(s3ckpt_checkpoint_verify(checkpoint, false, NULL, NULL, &scene->error));
    OK(s3ckpt_export(checkpoint, folder, NULL, &scene->error));
    s3ckpt_checkpoint_close(checkpoint);
    temp_folder_free(folder);
}

/* Half of it is chunks of zeros, which are stored nowhere. */
static void one_box_is_restored_into_many(void **state)
{
    struct scene *scene = *state;
    fill_noise(saved, sizeof saved, 2);
    memset(saved, 0, sizeof saved / 2);
    scene_launch(scene, 1, S3CKPT_OPTIONS());
    add_whole(scene->states[0], saved);
    OK(scene_save(scene, 1, NULL));
    scene_launch(scene, 1, S3CKPT_OPTIONS());
    add_tiles(scene->states[0], restored, 0, 0);
    reads_back(scene, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tree_finds_what_a_look_at_every_box_finds),
        scene_test(many_boxes_are_saved_compared_restored_verified_and_exported),
        scene_test(one_box_is_restored_into_many),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
