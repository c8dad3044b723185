/* Fails the Nth allocation of each operation, for every N. ASan finds what leaks. */
#include <errno.h>
#include <jansson.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/size.h"
#include "format/keys.h"
#include "test/support/scene.h"

static atomic_long countdown; /* the allocation that takes it to 0 fails */

static bool refused(void)
{
    if (atomic_fetch_sub(&countdown, 1) != 1)
        return false;
    errno = ENOMEM;
    return true;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses)
#define WRAP(type, name, failure, parameters, arguments)                                                     \
    type __real_##name parameters;                                                                           \
    type __wrap_##name parameters;                                                                           \
    type __wrap_##name parameters                                                                            \
    {                                                                                                        \
        return refused() ? failure : __real_##name arguments;                                                \
    }

WRAP(void *, malloc, NULL, (size_t size), (size))
WRAP(void *, calloc, NULL, (size_t count, size_t size), (count, size))
WRAP(void *, realloc, NULL, (void *old, size_t size), (old, size))
WRAP(void *, aligned_alloc, NULL, (size_t alignment, size_t size), (alignment, size))
WRAP(char *, strdup, NULL, (const char *text), (text))
WRAP(char *, strndup, NULL, (const char *text, size_t size), (text, size))
WRAP(int, vasprintf, -1, (char **text, const char *format, va_list values), (text, format, values))
WRAP(void *, mmap, MAP_FAILED, (void *at, size_t size, int access, int flags, int fd, off_t offset),
     (at, size, access, flags, fd, offset))
WRAP(int, pthread_create, EAGAIN,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*run)(void *), void *user),
     (thread, attributes, run, user))
WRAP(void *, ZSTD_createCCtx, NULL, (void), ())
WRAP(void *, ZSTD_createDCtx, NULL, (void), ())
WRAP(void *, curl_easy_init, NULL, (void), ())
WRAP(void *, curl_slist_append, NULL, (void *list, const char *text), (list, text))
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses)

enum { ROWS = 2, COLUMNS = 3000 };

struct trial {
    struct key url, folder;
    int64_t step; /* the highest that has been tried */
    s3ckpt_root *roots[2];
    s3ckpt_state *states[2];
    s3ckpt_checkpoint *checkpoint;
    s3ckpt_listing *listing;
    int32_t weights[ROWS][COLUMNS];
    float drifting[ROWS][COLUMNS]; /* Only incremental trials have this. */
    bool incremental;
    int64_t stamp;
    s3ckpt_error error;
};

static s3ckpt_status open_ranks(struct trial *t, int ranks)
{
    char run_id[S3CKPT_RUN_ID_SIZE];
    TRY(s3ckpt_new_run_id(run_id, &t->error));
    for (int rank = 0; rank < ranks; rank++) {
        TRY(s3ckpt_open(&t->roots[rank], t->url.text,
                        &S3CKPT_OPTIONS(.keep = 2, .rank = rank, .world_size = ranks, .run_id = run_id,
                                        .timeout_seconds = 2, .compression = S3CKPT_COMPRESS_ON,
                                        .incremental = t->incremental),
                        &t->error));
        if (s3ckpt_state_new(&t->states[rank]))
            return fail_memory(&t->error);
        s3ckpt_add_tensor(t->states[rank], "w",
                          &S3CKPT_TENSOR(.data = t->weights[rank], .dtype = S3CKPT_I32, .ndim = 2,
                                         .shape = {ROWS, COLUMNS}, .offset = S3CKPT_DIMS(rank, 0),
                                         .extent = S3CKPT_DIMS(ROWS / ranks, COLUMNS)));
        if (t->incremental)
            s3ckpt_add_tensor(t->states[rank], "drifting",
                              &S3CKPT_TENSOR(.data = t->drifting[rank], .dtype = S3CKPT_F32, .ndim = 2,
                                             .shape = {ROWS, COLUMNS}, .offset = S3CKPT_DIMS(rank, 0),
                                             .extent = S3CKPT_DIMS(ROWS / ranks, COLUMNS)));
        s3ckpt_add_int(t->states[rank], "stamp", &t->stamp);
    }
    return S3CKPT_OK;
}

static s3ckpt_status close_all(struct trial *t, s3ckpt_status status)
{
    s3ckpt_listing_free(t->listing);
    s3ckpt_checkpoint_close(t->checkpoint);
    t->listing = NULL;
    t->checkpoint = NULL;
    for (int rank = 0; rank < 2; rank++) {
        s3ckpt_status closed = s3ckpt_close(t->roots[rank], status ? NULL : &t->error);
        status = status ? status : closed;
        s3ckpt_state_free(t->states[rank]);
        t->roots[rank] = NULL;
        t->states[rank] = NULL;
    }
    return status;
}

static void drift(float (*floats)[COLUMNS], int64_t step)
{
    fill_noise(floats, ROWS * sizeof *floats, 1);
    floats[0][step % COLUMNS] = 1;
}

static s3ckpt_status restore(struct trial *t)
{
    int64_t step;
    memset(t->weights, 0, sizeof t->weights);
    memset(t->drifting, 0, sizeof t->drifting);
    TRY(open_ranks(t, 1));
    TRY(s3ckpt_restore(t->roots[0], S3CKPT_LATEST, t->states[0], NULL,
                       &S3CKPT_RESTORE_OPTIONS(.fallback = true), &step, &t->error));
    assert_int_equal(t->stamp, step);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        assert_int_equal(t->weights[i / COLUMNS][i % COLUMNS], step + i / 100);
    static float expected[ROWS][COLUMNS];
    drift(expected, step);
    if (t->incremental)
        assert_memory_equal(t->drifting, expected, sizeof expected);
    return S3CKPT_OK;
}

static s3ckpt_status restore_the_last(struct trial *t)
{
    TRY(restore(t));
    assert_int_equal(t->stamp, t->step);
    return S3CKPT_OK;
}

static s3ckpt_status save_next(struct trial *t, int ranks)
{
    t->stamp = ++t->step;
    for (int i = 0; i < ROWS * COLUMNS; i++)
        t->weights[i / COLUMNS][i % COLUMNS] = (int32_t)t->step + i / 100;
    drift(t->drifting, t->step);
    s3ckpt_status status = S3CKPT_OK;
    for (int rank = 0; rank < ranks; rank++) {
        s3ckpt_status own = s3ckpt_save(t->roots[rank], t->step, t->states[rank], NULL,
                                        &S3CKPT_SAVE_OPTIONS(.metadata = "{\"loss\": 1}"), NULL, &t->error);
        status = status ? status : own;
    }
    return status;
}

/* Only a root's second save has differences. */
static s3ckpt_status save_on(struct trial *t, int ranks)
{
    TRY(open_ranks(t, ranks));
    TRY(save_next(t, ranks));
    return t->incremental ? save_next(t, ranks) : S3CKPT_OK;
}

static s3ckpt_status save(struct trial *t)
{
    return save_on(t, 1);
}

static s3ckpt_status save_on_two(struct trial *t)
{
    return save_on(t, 2);
}

/* Remains would make each trial longer than the one before. */
static s3ckpt_status tidy(struct trial *t)
{
    TRY(open_ranks(t, 1));
    return s3ckpt_prune(t->roots[0], &S3CKPT_POLICY(.keep = 1, .grace_seconds = -1), false, NULL, &t->error);
}

static s3ckpt_status manage(struct trial *t)
{
    TRY(tidy(t));
    TRY(s3ckpt_pin(t->roots[0], t->step, NULL, &t->error));
    TRY(s3ckpt_unpin(t->roots[0], t->step, NULL, &t->error));
    TRY(s3ckpt_list(t->roots[0], false, &t->listing, &t->error));
    assert_true(s3ckpt_listing_count(t->listing) > 0);
    return S3CKPT_OK;
}

static s3ckpt_status export(struct trial *t)
{
    TRY(open_ranks(t, 1));
    TRY(s3ckpt_checkpoint_open(&t->checkpoint, t->roots[0], S3CKPT_LATEST, NULL, &t->error));
    TRY(s3ckpt_checkpoint_verify(t->checkpoint, false, NULL, NULL, &t->error));
    TRY(s3ckpt_export(t->checkpoint, t->folder.text,
                      &S3CKPT_EXPORT_OPTIONS(.overwrite = true, .no_sync = true), &t->error));
    struct stat file;
    assert_int_equal(stat(key_format("%s/model.safetensors", t->folder.text).text, &file), 0);
    size_t size = sizeof t->weights + (t->incremental ? sizeof t->drifting : 0);
    assert_in_range(file.st_size, size, size + 200 + 100 * t->incremental);
    return S3CKPT_OK;
}

static s3ckpt_status import(struct trial *t)
{
    TRY(open_ranks(t, 1));
    TRY(s3ckpt_import(t->roots[0], S3CKPT_NO_STEP, t->folder.text,
                      &S3CKPT_SAVE_OPTIONS(.name = "files", .if_exists = S3CKPT_REPLACE, .blocking = true),
                      NULL, &t->error));
    TRY(s3ckpt_checkpoint_open(&t->checkpoint, t->roots[0], 0, "files", &t->error));
    assert_non_null(s3ckpt_checkpoint_find(t->checkpoint, "w"));
    return s3ckpt_remove(t->roots[0], 0, "files", &t->error);
}

static void sweep(struct trial *t, s3ckpt_status (*operation)(struct trial *), long stride)
{
    long failures = 0;
    for (long nth = 1, left = 0; left <= 0; nth += stride) {
        int64_t before = t->step;
        atomic_store(&countdown, nth);
        s3ckpt_status status = close_all(t, operation(t));
        left = atomic_exchange(&countdown, 0);
        if (left > 0)
            assert_status(status, S3CKPT_OK, &t->error);
        if (status == S3CKPT_DAMAGED || status == S3CKPT_NOT_FOUND || status == S3CKPT_TOO_NEW)
            assert_status(status, S3CKPT_NO_MEMORY, &t->error); /* no checkpoint may be taken for bad */
        failures += status != S3CKPT_OK;
        bool committed = t->step != before && !status;
        assert_status(close_all(t, committed ? restore_the_last(t) : restore(t)), S3CKPT_OK, &t->error);
        if (operation != restore_the_last && operation != export)
            assert_status(close_all(t, tidy(t)), S3CKPT_OK, &t->error);
    }
    assert_true(failures > 0);
}

static void sweep_all(const struct scene *scene, struct key url, bool incremental, long stride)
{
    static struct trial trial;
    trial = (struct trial){
        .url = url, .incremental = incremental, .folder = key_format("%s/files", scene->folder)};
    assert_status(close_all(&trial, save(&trial)), S3CKPT_OK, &trial.error);
    s3ckpt_status (*const operations[])(struct trial *) = {restore_the_last, export,     import, save,
                                                           manage,           save_on_two};
    for (size_t i = 0; i < COUNT_OF(operations); i++)
        sweep(&trial, operations[i], stride);
}

static void in_a_directory(void **state)
{
    const struct scene *scene = *state;
    sweep_all(scene, key_format("%s/root", scene->folder), false, testing_in_full() ? 1 : 13);
}

static void incrementally(void **state)
{
    const struct scene *scene = *state;
    sweep_all(scene, key_format("%s/root", scene->folder), true, testing_in_full() ? 1 : 71);
}

static void in_s3(void **state)
{
    const struct scene *scene = *state;
    const char *bucket = getenv("S3CKPT_TEST_S3");
    if (!bucket)
        skip();
    sweep_all(scene, key_format("%s%s", bucket, strrchr(scene->folder, '/')), false,
              testing_in_full() ? 7 : 113);
}

int main(void)
{
    json_set_alloc_funcs(__wrap_malloc, free);
    const struct CMUnitTest tests[] = {scene_test(in_a_directory), scene_test(incrementally),
                                       scene_test(in_s3)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
