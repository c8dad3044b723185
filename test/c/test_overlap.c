/*
 * Launches, readers and pruners that overlap in one exact way. Each test holds one request of a root while
 * other roots act. The explorer finds such histories by chance; these stay whatever becomes of its seeds.
 */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/size.h"
#include "root.h"
#include "save/saver.h"
#include "test/support/scene.h"

#define TWO_DAYS_MS INT64_C(172800000)

/* A root with one rank, whose state is one number, and whose store can be meddled with. */
struct launch {
    struct scene *scene;
    s3ckpt_root *root;
    s3ckpt_state *state;
    s3ckpt_job *job;
    s3ckpt_error error;
    int64_t content;

    struct store_ops ops;
    const struct store_ops *real;
    int64_t clock_error_ms;
    atomic_bool read_only, cannot_list;
    /* `meanwhile` runs once, before the first put or listing, as chosen, whose key holds `held_key`. */
    const char *_Atomic held_key;
    atomic_bool holds_listing;
    void (*meanwhile)(struct launch *held);
};

static struct launch launches[4];
static size_t launch_count;

static struct launch *launch_of(struct store *store)
{
    struct launch *launch = launches;
    while (store->ops != &launch->ops)
        launch++;
    return launch;
}

static void hold(struct launch *launch, const char *key, bool listing)
{
    const char *held_key = launch->held_key;
    if (held_key && launch->holds_listing == listing && strstr(key, held_key) &&
        atomic_compare_exchange_strong(&launch->held_key, &held_key, NULL))
        launch->meanwhile(launch);
}

static s3ckpt_status put(struct store *store, const char *key, const struct store_body *body,
                         const struct call *call)
{
    struct launch *launch = launch_of(store);
    if (launch->read_only)
        return fail(call->error, S3CKPT_DENIED, "read only");
    hold(launch, key, false);
    return launch->real->put(store, key, body, call);
}

static s3ckpt_status list(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                          void *user, const struct call *call)
{
    struct launch *launch = launch_of(store);
    hold(launch, prefix, true);
    if (launch->cannot_list)
        return fail(call->error, S3CKPT_IO_ERROR, "no listing");
    return launch->real->list(store, prefix, shallow, visit, user, call);
}

static int64_t now_ms(struct store *store)
{
    return launch_of(store)->real->now_ms(store) + launch_of(store)->clock_error_ms;
}

static struct launch *start(struct scene *scene, s3ckpt_options options)
{
    assert_true(launch_count < COUNT_OF(launches));
    struct launch *launch = &launches[launch_count++];
    *launch = (struct launch){.scene = scene};
    options.connections = 1;
    options.compression = S3CKPT_COMPRESS_OFF;
    OK(s3ckpt_open(&launch->root, scene->folder, &options, &scene->error));
    OK(s3ckpt_state_new(&launch->state));
    OK(s3ckpt_add_int(launch->state, "content", &launch->content));
    launch->real = launch->root->series.store->ops;
    launch->ops = *launch->real;
    launch->ops.put = put;
    launch->ops.list = list;
    launch->ops.now_ms = now_ms;
    launch->root->series.store->ops = &launch->ops;
    return launch;
}

static void end_newest(void)
{
    struct launch *launch = &launches[--launch_count];
    s3ckpt_close(launch->root, NULL);
    s3ckpt_job_free(launch->job);
    s3ckpt_state_free(launch->state);
}

static int end_all(void **state)
{
    while (launch_count)
        end_newest();
    return scene_close(state);
}

static int start_afresh(void **state)
{
    end_all(state);
    return scene_open(state);
}

static s3ckpt_status save_with(struct launch *launch, int64_t step, int64_t content,
                               s3ckpt_save_options options)
{
    s3ckpt_job_free(launch->job);
    launch->content = content;
    TRY(s3ckpt_save(launch->root, step, launch->state, NULL, &options, &launch->job, &launch->error));
    s3ckpt_status status = s3ckpt_job_wait(launch->job, -1, &launch->error);
    await_sweep(launch->root);
    return status;
}

static void save(struct launch *launch, int64_t step, int64_t content)
{
    assert_status(save_with(launch, step, content, S3CKPT_SAVE_OPTIONS()), S3CKPT_OK, &launch->error);
}

static void restore(struct launch *launch, int64_t step, s3ckpt_restore_options options)
{
    assert_status(s3ckpt_restore(launch->root, step, launch->state, NULL, &options, NULL, &launch->error),
                  S3CKPT_OK, &launch->error);
}

static const char *warnings_of(const struct launch *launch)
{
    return s3ckpt_job_report(launch->job)->warnings;
}

static int64_t latest_content(struct scene *scene)
{
    struct launch *reader = start(scene, S3CKPT_OPTIONS());
    restore(reader, S3CKPT_LATEST, S3CKPT_RESTORE_OPTIONS());
    int64_t content = reader->content;
    end_newest();
    return content;
}

static void save_first_steps(struct scene *scene)
{
    struct launch *launch = start(scene, S3CKPT_OPTIONS());
    for (int64_t step = 100; step <= 300; step += 100)
        save(launch, step, step);
    end_newest();
}

/* ---- Two launches that rewind ---- */

static void successor_rewinds(struct launch *held)
{
    struct launch *successor = start(held->scene, S3CKPT_OPTIONS());
    restore(successor, 100, S3CKPT_RESTORE_OPTIONS(.rewind = true));
    save(successor, 150, 1150);
    assert_string_equal(warnings_of(successor), "");
}

/* The first launch saves a higher step than its successor, so that sharing a timeline would not do. */
static void the_later_rewind_wins_wherever_the_first_stalls(void **state)
{
    const char *stalls[] = {"/data/", "/catalog-", "/manifest-"};
    const int64_t clock_errors[] = {0, TWO_DAYS_MS, -TWO_DAYS_MS};
    for (size_t i = 0; i < 2 * COUNT_OF(stalls) * COUNT_OF(clock_errors); i++) {
        assert_int_equal(start_afresh(state), 0);
        struct scene *scene = *state;
        bool rewinds_in_save = i % 2;
        save_first_steps(scene);
        struct launch *first = start(scene, S3CKPT_OPTIONS());
        first->clock_error_ms = clock_errors[i / 2 % COUNT_OF(clock_errors)];
        if (!rewinds_in_save)
            restore(first, 100, S3CKPT_RESTORE_OPTIONS(.rewind = true));
        first->held_key = stalls[i / 2 / COUNT_OF(clock_errors)];
        first->meanwhile = successor_rewinds;
        assert_int_equal(save_with(first, 250, 2250, S3CKPT_SAVE_OPTIONS(.rewind = rewinds_in_save)),
                         S3CKPT_OK);
        assert_says(warnings_of(first), "another launch has rewound later");
        assert_int_equal(latest_content(scene), 1150);

        assert_int_equal(save_with(first, 150, 2150, S3CKPT_SAVE_OPTIONS(.if_exists = S3CKPT_REPLACE)),
                         S3CKPT_EXISTS);
        save(&launches[1], 250, 1250);
        assert_int_equal(latest_content(scene), 1250);
    }
}

static void the_clock_orders_rewinds_whose_claims_are_late_or_refused(void **state)
{
    struct scene *scene = *state;
    save_first_steps(scene);
    struct launch *first = start(scene, S3CKPT_OPTIONS());
    first->clock_error_ms = -100; /* as if the successor took that long to start */
    first->held_key = "/timelines/";
    first->meanwhile = successor_rewinds;
    assert_int_equal(save_with(first, 250, 2250, S3CKPT_SAVE_OPTIONS(.rewind = true)), S3CKPT_OK);
    assert_says(warnings_of(first), "another launch has rewound later");
    assert_int_equal(latest_content(scene), 1150);

    first->clock_error_ms = 0;
    first->read_only = true;
    restore(first, 100, S3CKPT_RESTORE_OPTIONS(.rewind = true));
    first->read_only = false;
    save(first, 120, 2120);
    assert_int_equal(latest_content(scene), 2120);
}

static void cancel_the_save(struct launch *held)
{
    held->read_only = true;
    s3ckpt_job_cancel(held->root->saver->jobs);
}

static void a_rewind_that_is_cancelled_is_claimed_by_the_next_save(void **state)
{
    struct scene *scene = *state;
    save_first_steps(scene);
    struct launch *old = start(scene, S3CKPT_OPTIONS()), *new = start(scene, S3CKPT_OPTIONS());
    save(old, 400, 1400);
    new->held_key = "/timelines/";
    new->meanwhile = cancel_the_save;
    assert_int_equal(save_with(new, 150, 2150, S3CKPT_SAVE_OPTIONS(.rewind = true)), S3CKPT_CANCELLED);
    new->read_only = false;
    save(new, 160, 2160);
    save(old, 500, 1500);
    assert_says(warnings_of(old), "another launch has rewound later");
    assert_int_equal(latest_content(scene), 2160);
}

static void the_later_fallback_wins(void **state)
{
    struct scene *scene = *state;
    save_first_steps(scene);
    assert_int_equal(remove(scene_file(scene, "300steps/*/data/*")), 0);
    struct launch *first = start(scene, S3CKPT_OPTIONS()), *second = start(scene, S3CKPT_OPTIONS());
    restore(first, S3CKPT_LATEST, S3CKPT_RESTORE_OPTIONS(.fallback = true));
    restore(second, S3CKPT_LATEST, S3CKPT_RESTORE_OPTIONS(.fallback = true));
    save(second, 210, 1210);
    save(first, 290, 2290);
    assert_says(warnings_of(first), "another launch has rewound later");
    assert_int_equal(latest_content(scene), 1210);
}

static void a_launch_is_told_of_a_rewind_between_its_saves(void **state)
{
    struct scene *scene = *state;
    struct launch *first = start(scene, S3CKPT_OPTIONS());
    save(first, 100, 100);
    save(first, 200, 200);
    successor_rewinds(first);
    save(first, 300, 300);
    assert_says(warnings_of(first), "300steps is saved behind 150steps");
}

static void a_stalled_save_does_not_join_a_later_rewind(void **state)
{
    struct scene *scene = *state;
    save_first_steps(scene);
    struct launch *first = start(scene, S3CKPT_OPTIONS());
    first->held_key = "/data/";
    first->meanwhile = successor_rewinds;
    save(first, 400, 400);
    assert_int_equal(latest_content(scene), 1150);
}

static void successor_replaces_the_start(struct launch *held)
{
    clock_sleep(2.1); /* longer than two clocks may disagree */
    struct launch *successor = start(held->scene, S3CKPT_OPTIONS());
    assert_int_equal(save_with(successor, 100, 1100, S3CKPT_SAVE_OPTIONS(.rewind = true)), S3CKPT_OK);
}

static void a_stalled_rewind_stays_behind_a_checkpoint_that_it_reads(void **state)
{
    struct scene *scene = *state;
    save_first_steps(scene);
    struct launch *first = start(scene, S3CKPT_OPTIONS());
    first->held_key = "100steps/";
    first->holds_listing = true;
    first->meanwhile = successor_replaces_the_start;
    restore(first, 100, S3CKPT_RESTORE_OPTIONS(.rewind = true));
    assert_int_equal(first->content, 1100);
    save(first, 250, 2250);
    assert_says(warnings_of(first), "another launch has rewound later");
    assert_int_equal(latest_content(scene), 1100);
}

static void a_first_save_that_stalls_at_once_stays_behind_a_later_rewind(void **state)
{
    struct scene *scene = *state;
    save_first_steps(scene);
    struct launch *first = start(scene, S3CKPT_OPTIONS());
    first->held_key = ""; /* its very first listing */
    first->holds_listing = true;
    first->meanwhile = successor_replaces_the_start;
    save(first, 400, 2400);
    assert_says(warnings_of(first), "another launch has rewound later");
    assert_int_equal(latest_content(scene), 1100);
}

static void only_the_last_claim_stays(void **state)
{
    struct scene *scene = *state;
    save_first_steps(scene);
    struct launch *launch = start(scene, S3CKPT_OPTIONS());
    for (int i = 0; i < 3; i++)
        restore(launch, 100, S3CKPT_RESTORE_OPTIONS(.rewind = true));
    assert_int_equal(remove(scene_file(scene, ".s3ckpt/timelines/*")), 0);
    assert_null(scene_file(scene, ".s3ckpt/timelines/*"));
}

/* ---- Loading an old step on the side ---- */

static void a_teacher_from_before_a_rewind_leaves_the_saves_the_latest(void **state)
{
    struct scene *scene = *state;
    save_first_steps(scene);
    struct launch *launch = start(scene, S3CKPT_OPTIONS());
    restore(launch, 200, S3CKPT_RESTORE_OPTIONS(.rewind = true));
    restore(launch, 100, S3CKPT_RESTORE_OPTIONS());
    save(launch, 210, 1210);
    assert_int_equal(latest_content(scene), 1210);

    /* The teacher is loaded after the resume, before it, or with none. */
    for (int order = 0; order < 3; order++) {
        end_newest();
        launch = start(scene, S3CKPT_OPTIONS());
        restore(launch, order ? 100 : S3CKPT_LATEST, S3CKPT_RESTORE_OPTIONS());
        if (order < 2)
            restore(launch, order ? S3CKPT_LATEST : 100, S3CKPT_RESTORE_OPTIONS());
        save(launch, 220 + order, 1220 + order);
        assert_string_equal(warnings_of(launch), "");
        assert_int_equal(latest_content(scene), 1220 + order);
    }
}

/* ---- A reader beside a trainer that prunes ---- */

static int64_t trained_step;
static int delays_left;

static void trainer_goes_on(struct launch *held)
{
    static char newest[32];
    trained_step += 50;
    save(&launches[0], trained_step, trained_step);
    text_print(newest, sizeof newest, "%jdsteps/", (intmax_t)trained_step);
    if (--delays_left)
        held->held_key = newest;
}

static void a_delayed_reader_gets_nothing_older_than_the_latest(void **state)
{
    struct scene *scene = *state;
    struct launch *trainer =
        start(scene, S3CKPT_OPTIONS(.policy = &S3CKPT_POLICY(.keep = 1, .keep_every = 1000)));
    save(trainer, 1000, 1000);
    for (int delays = 1; delays <= 6; delays++) {
        struct launch *reader = start(scene, S3CKPT_OPTIONS());
        trained_step = MAX(trained_step, 1000);
        delays_left = delays + 1;
        trainer_goes_on(reader);
        int64_t latest = trained_step;
        reader->holds_listing = true;
        reader->meanwhile = trainer_goes_on;
        restore(reader, S3CKPT_LATEST, S3CKPT_RESTORE_OPTIONS());
        assert_true(trained_step > latest && reader->content >= latest);
        end_newest();
    }
}

/* ---- A sweep during a commit ---- */

static void job_is_cancelled(struct launch *held)
{
    s3ckpt_job_cancel(held->job);
}

static void listings_fail(struct launch *held)
{
    held->cannot_list = true;
}

static bool sweeps;
static void (*after_manifest)(struct launch *held);

static void before_manifest(struct launch *held)
{
    struct scene *scene = held->scene;
    if (sweeps) {
        OK(s3ckpt_prune(start(scene, S3CKPT_OPTIONS())->root, &S3CKPT_POLICY(.keep = 9, .grace_seconds = -1),
                        false, NULL, &scene->error));
        end_newest();
    }
    held->held_key = "steps/";
    held->holds_listing = true;
    held->meanwhile = after_manifest;
}

static s3ckpt_status save_disturbed(struct scene *scene, int64_t step, bool swept,
                                    void (*then)(struct launch *held))
{
    struct launch *launch = start(scene, S3CKPT_OPTIONS());
    sweeps = swept;
    after_manifest = then;
    launch->held_key = "/manifest-";
    launch->meanwhile = before_manifest;
    s3ckpt_status status = save_with(launch, step, step, S3CKPT_SAVE_OPTIONS());
    end_newest();
    return status;
}

static void a_commit_that_is_not_confirmed_is_in_doubt(void **state)
{
    struct scene *scene = *state;
    assert_int_equal(save_disturbed(scene, 1, false, job_is_cancelled), S3CKPT_OK);
    assert_int_equal(save_disturbed(scene, 2, true, job_is_cancelled), S3CKPT_IN_DOUBT);
    assert_int_equal(latest_content(scene), 1);
    assert_int_equal(save_disturbed(scene, 3, false, listings_fail), S3CKPT_IN_DOUBT);
    assert_int_equal(save_disturbed(scene, 4, true, listings_fail), S3CKPT_IN_DOUBT);
}

#define overlap_test(function) cmocka_unit_test_setup_teardown(function, scene_open, end_all)

int main(void)
{
    const struct CMUnitTest tests[] = {
        overlap_test(the_later_rewind_wins_wherever_the_first_stalls),
        overlap_test(the_clock_orders_rewinds_whose_claims_are_late_or_refused),
        overlap_test(a_rewind_that_is_cancelled_is_claimed_by_the_next_save),
        overlap_test(the_later_fallback_wins),
        overlap_test(a_launch_is_told_of_a_rewind_between_its_saves),
        overlap_test(a_stalled_save_does_not_join_a_later_rewind),
        overlap_test(a_stalled_rewind_stays_behind_a_checkpoint_that_it_reads),
        overlap_test(a_first_save_that_stalls_at_once_stays_behind_a_later_rewind),
        overlap_test(only_the_last_claim_stays),
        overlap_test(a_teacher_from_before_a_rewind_leaves_the_saves_the_latest),
        overlap_test(a_delayed_reader_gets_nothing_older_than_the_latest),
        overlap_test(a_commit_that_is_not_confirmed_is_in_doubt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
