#include "test/support/scene.h"

#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "root.h"
#include "save/saver.h"

int scene_open(void **state)
{
    struct scene *scene = *state = calloc(1, sizeof *scene);
    if (!scene)
        return -1;
    scene->folder = temp_folder_new();
    return 0;
}

static void close_ranks(struct scene *scene)
{
    for (int rank = 0; rank < scene->world_size; rank++) {
        s3ckpt_job_free(scene->jobs[rank]);
        scene->jobs[rank] = NULL;
        s3ckpt_state_free(scene->states[rank]);
        OK(s3ckpt_close(scene->roots[rank], &scene->error));
    }
    scene->world_size = 0;
}

int scene_close(void **state)
{
    struct scene *scene = *state;
    close_ranks(scene);
    temp_folder_free(scene->folder);
    free(scene);
    return 0;
}

void check_says(const char *text, const char *part, const char *file, int line)
{
    if (strstr(text, part))
        return;
    print_error("\"%s\" is not in: %s\n", part, text);
    _fail(file, line);
}

void scene_launch(struct scene *scene, int world_size, s3ckpt_options options)
{
    char run_id[S3CKPT_RUN_ID_SIZE];
    close_ranks(scene);
    OK(s3ckpt_new_run_id(run_id, &scene->error));
    options.run_id = run_id;
    options.world_size = world_size;
    for (; scene->world_size < world_size; scene->world_size++) {
        options.rank = scene->world_size;
        OK(s3ckpt_open(&scene->roots[options.rank], scene->folder, &options, &scene->error));
        OK(s3ckpt_state_new(&scene->states[options.rank]));
    }
}

void scene_add_content(struct scene *scene)
{
    static int64_t content;
    OK(s3ckpt_add_int(scene->states[0], "content", &content));
}

void await_sweep(const s3ckpt_root *root)
{
    while (root->saver && atomic_load(&root->saver->sweeping))
        clock_sleep(0.0002);
}

s3ckpt_status scene_save(struct scene *scene, int64_t step, const s3ckpt_save_options *options)
{
    s3ckpt_status statuses[SCENE_RANKS] = {0};
    for (int rank = 0; rank < scene->world_size; rank++) {
        s3ckpt_job_free(scene->jobs[rank]);
        statuses[rank] = s3ckpt_save(scene->roots[rank], step, scene->states[rank], NULL, options,
                                     &scene->jobs[rank], &scene->error);
    }
    for (int rank = 0; rank < scene->world_size; rank++)
        if (!statuses[rank])
            statuses[rank] = s3ckpt_job_wait(scene->jobs[rank], -1, &scene->error);
    for (int rank = 0; rank < scene->world_size; rank++)
        await_sweep(scene->roots[rank]);
    for (int rank = 1; rank < scene->world_size; rank++)
        EXPECT(statuses[0], statuses[rank]);
    return statuses[0];
}

s3ckpt_status scene_read(struct scene *scene, int rank)
{
    s3ckpt_checkpoint *checkpoint;
    TRY(s3ckpt_checkpoint_open(&checkpoint, scene->roots[rank], S3CKPT_LATEST, NULL, &scene->error));
    s3ckpt_status status = s3ckpt_checkpoint_read(checkpoint, scene->states[rank], NULL, &scene->error);
    s3ckpt_checkpoint_close(checkpoint);
    return status;
}

const char *scene_file(const struct scene *scene, const char *pattern)
{
    static char path[PATH_MAX];
    glob_t found;
    text_print(path, sizeof path, "%s/%s", scene->folder, pattern);
    bool any = glob(path, 0, NULL, &found) == 0;
    if (any)
        text_print(path, sizeof path, "%s", found.gl_pathv[0]);
    globfree(&found);
    return any ? path : NULL;
}
