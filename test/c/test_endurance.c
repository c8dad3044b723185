/* What a long run, and one that ends at any moment, leave behind. */
#include <dirent.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "format/keys.h"
#include "test/support/scene.h"

static int entries_in(const char *folder)
{
    DIR *open = opendir(folder);
    assert_non_null(open);
    int count = 0;
    while (readdir(open))
        count++;
    closedir(open);
    return count;
}

static size_t bytes_in_use(void)
{
    struct mallinfo2 heap = mallinfo2(); /* zeros under ASan, which finds leaks by itself */
    return heap.uordblks + heap.hblkhd;
}

static struct key s3_root(const struct scene *scene)
{
    const char *bucket = getenv("S3CKPT_TEST_S3");
    if (!bucket)
        skip();
    return key_format("%s%s", bucket, strrchr(scene->folder, '/'));
}

/* Threads and connections start as they are needed, so their limits are low, to be reached early. */
static void stays_flat(struct scene *scene, const char *url, int64_t saves)
{
    static char data[70000];
    s3ckpt_root *root;
    s3ckpt_state *state;
    OK(s3ckpt_state_new(&state));
    OK(s3ckpt_add_bytes(state, "data", data, sizeof data, 0));
    OK(s3ckpt_open(&root, url, &S3CKPT_OPTIONS(.keep = 2, .threads = 1, .connections = 1), &scene->error));
    int threads = 0, descriptors = 0;
    size_t bytes = 0;
    for (int64_t step = 1, restored; step <= saves; step++) {
        fill_noise(data, sizeof data, (uint64_t)step);
        OK(s3ckpt_save(root, step, state, NULL, NULL, NULL, &scene->error));
        if (step % 10)
            continue;
        OK(s3ckpt_resume(root, state, NULL, &restored, &scene->error));
        OK(s3ckpt_flush(root, &scene->error));
        assert_int_equal(restored, step);
        if (step == 50) {
            threads = entries_in("/proc/self/task");
            descriptors = entries_in("/proc/self/fd");
            bytes = bytes_in_use();
        }
    }
    assert_in_range(entries_in("/proc/self/task"), 1, threads);
    assert_in_range(entries_in("/proc/self/fd"), 1, descriptors + 2);
    assert_in_range(bytes_in_use(), 0, bytes + (128 << 10));
    OK(s3ckpt_close(root, &scene->error));
    s3ckpt_state_free(state);
}

static void a_thousand_saves_to_a_directory(void **state)
{
    struct scene *scene = *state;
    stays_flat(scene, scene->folder, 1000);
}

static void many_saves_to_s3(void **state)
{
    stays_flat(*state, s3_root(*state).text, testing_in_full() ? 1000 : 150);
}

static char weights[12 << 20], expected[sizeof weights];

static s3ckpt_state *open_weights(s3ckpt_root **root, const char *url)
{
    s3ckpt_state *state;
    if (s3ckpt_open(root, url, &S3CKPT_OPTIONS(.keep = 1, .part_size = 5 << 20), NULL) ||
        s3ckpt_state_new(&state) || s3ckpt_add_bytes(state, "weights", weights, sizeof weights, 0))
        abort();
    return state;
}

static void exits_midway(struct scene *scene, const char *url)
{
    static s3ckpt_root *root; /* static, so that what the child leaves open is no leak */
    static s3ckpt_state *state;
    int cut_short = 0;
    for (int64_t step = 0; step < 14; step++) {
        fill_noise(weights, sizeof weights, (uint64_t)step);
        pid_t child = fork();
        if (!child) {
            alarm(60);
            state = open_weights(&root, url);
            s3ckpt_status status =
                s3ckpt_save(root, step, state, NULL, &S3CKPT_SAVE_OPTIONS(.blocking = !step), NULL, NULL);
            usleep((useconds_t)((step - 1) * (step - 1) * 1000));
            exit((int)status);
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, 0);

        int64_t latest;
        state = open_weights(&root, url);
        OK(s3ckpt_restore(root, S3CKPT_LATEST, state, NULL, NULL, &latest, &scene->error));
        fill_noise(expected, sizeof expected, (uint64_t)latest);
        assert_true(memcmp(weights, expected, sizeof weights) == 0);
        cut_short += latest != step;
        OK(s3ckpt_close(root, &scene->error));
        s3ckpt_state_free(state);
    }
    assert_true(cut_short > 0);
}

static void exiting_during_a_save_to_a_directory(void **state)
{
    struct scene *scene = *state;
    exits_midway(scene, scene->folder);
}

static void exiting_during_a_save_to_s3(void **state)
{
    exits_midway(*state, s3_root(*state).text);
}

int main(void)
{
    setvbuf(stdout, NULL, _IONBF, 0); /* or each child would print it again */
    const struct CMUnitTest tests[] = {
        scene_test(a_thousand_saves_to_a_directory),
        scene_test(many_saves_to_s3),
        scene_test(exiting_during_a_save_to_a_directory),
        scene_test(exiting_during_a_save_to_s3),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
