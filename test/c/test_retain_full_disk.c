/* A trainer on a file system that is really full: a small tmpfs in this process's own mount namespace. */
#include <fcntl.h>
#include <sched.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

#include "format/keys.h"
#include "test/support/scene.h"

enum { RANKS = 3, SHARD = 200 << 10 };

static bool has_namespace;
static char weights[RANKS][SHARD];

static bool write_text(const char *path, const char *text)
{
    int file = open(path, O_WRONLY | O_CLOEXEC);
    bool written = file >= 0 && write(file, text, strlen(text)) > 0;
    close(file);
    return written;
}

static bool enter_namespace(void)
{
    struct key users = key_format("0 %u 1", getuid()), groups = key_format("0 %u 1", getgid());
    bool entered =
        !unshare(CLONE_NEWNS) ||
        (!unshare(CLONE_NEWUSER | CLONE_NEWNS) && write_text("/proc/self/setgroups", "deny") &&
         write_text("/proc/self/uid_map", users.text) && write_text("/proc/self/gid_map", groups.text));
    return entered && !mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL);
}

static void launch(struct scene *scene, int world_size, const s3ckpt_policy *policy)
{
    scene_launch(scene, world_size, S3CKPT_OPTIONS(.policy = policy, .timeout_seconds = 20));
    for (int rank = 0; rank < world_size; rank++) {
        fill_noise(weights[rank], SHARD, (uint64_t)rank);
        OK(s3ckpt_add_bytes(scene->states[rank], key_format("w%d", rank).text, weights[rank], SHARD, 0));
    }
}

/* Whether every rank succeeded. The error is the coordinator's. */
static bool save(struct scene *scene, int64_t step)
{
    bool saved = true;
    for (int rank = 0; rank < scene->world_size; rank++) {
        s3ckpt_job_free(scene->jobs[rank]);
        s3ckpt_save(scene->roots[rank], step, scene->states[rank], NULL, NULL, &scene->jobs[rank], NULL);
    }
    for (int rank = scene->world_size; rank--;)
        saved &= s3ckpt_job_wait(scene->jobs[rank], -1, &scene->error) == S3CKPT_OK;
    return saved;
}

static void a_trainer_gets_going_again_if_its_policy_leaves_room(void **state)
{
    struct scene *scene = *state;
    for (int ranks = 1; ranks <= RANKS; ranks += RANKS - 1) {
        /* Room for three checkpoints, and for the shards of all but one rank of a fourth. */
        if (!has_namespace ||
            mount("none", scene->folder, "tmpfs", 0,
                  key_format("size=%d", (4 * ranks - 1) * SHARD + SHARD / 2 + (ranks - 1) * 32768).text)) {
            print_message("a small file system needs a mount namespace\n");
            skip();
        }
        launch(scene, ranks, &S3CKPT_POLICY(.keep = 3));
        assert_true(save(scene, 1) && save(scene, 2) && save(scene, 3));
        assert_false(save(scene, 4));
        assert_says(scene->error.message, "one checkpoint more than the policy keeps");
        assert_non_null(scene_file(scene, "1steps/manifest-*"));
        assert_null(scene_file(scene, "4steps"));

        launch(scene, ranks, &S3CKPT_POLICY(.keep = 2));
        assert_false(save(scene, 4));
        assert_says(scene->error.message, "the next save may fit");
        assert_true(save(scene, 5) && save(scene, 6) && save(scene, 7));
        OK(scene_read(scene, 0));
        launch(scene, 0, NULL);
        assert_int_equal(umount(scene->folder), 0);
    }
}

int main(void)
{
    has_namespace = enter_namespace();
    const struct CMUnitTest tests[] = {scene_test(a_trainer_gets_going_again_if_its_policy_leaves_room)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
