/* A root in a temporary folder, with ranks that are roots of one process, for tests of the public API. */
#ifndef SUPPORT_SCENE_H
#define SUPPORT_SCENE_H

#include "test/support/testing.h"

#define SCENE_RANKS 8

struct scene {
    char *folder;
    int world_size;
    s3ckpt_root *roots[SCENE_RANKS];
    s3ckpt_state *states[SCENE_RANKS];
    s3ckpt_job *jobs[SCENE_RANKS];
    s3ckpt_error error;
};

/* cmocka set-up and tear-down, whose state is a struct scene. */
int scene_open(void **state);
int scene_close(void **state);
#define scene_test(function) cmocka_unit_test_setup_teardown(function, scene_open, scene_close)

/* For a function whose scene is called `scene`. */
#define EXPECT(wanted, status) assert_status(status, wanted, &scene->error)
#define OK(status) EXPECT(S3CKPT_OK, status)
#define assert_says(text, part) check_says(text, part, __FILE__, __LINE__)
void check_says(const char *text, const char *part, const char *file, int line);

/* Closes the ranks there are, and opens new ones with a fresh run id and empty states. */
void scene_launch(struct scene *scene, int world_size, s3ckpt_options options);
/* Gives the first rank an entry, for tests to which the content does not matter. */
void scene_add_content(struct scene *scene);
/* Waits for the sweep that may follow a save, after which a test can meddle with the root's store. */
void await_sweep(const s3ckpt_root *root);
/* Saves on every rank and waits. All must end alike; the status is theirs, and the error the last rank's. */
s3ckpt_status scene_save(struct scene *scene, int64_t step, const s3ckpt_save_options *options);
/* Fills one rank's state from the latest checkpoint, on that rank alone. */
s3ckpt_status scene_read(struct scene *scene, int rank);
/* The path of the first file in the root that matches the glob, good until the next call; NULL if none does.
 */
const char *scene_file(const struct scene *scene, const char *pattern);

#endif
