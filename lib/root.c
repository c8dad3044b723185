/* This file opens and closes a root, and hands out its parts. */
#include "root.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/descriptor.h"
#include "base/fork.h"
#include "format/policy.h"
#include "save/saver.h"
#include "series/damage.h"

const char *s3ckpt_version(void)
{
    return S3CKPT_VERSION;
}

/* Replaces the text by a copy that the root owns. */
static s3ckpt_status own_text(s3ckpt_root *root, const char **text, s3ckpt_error *error)
{
    size_t number;
    if (!*text)
        return S3CKPT_OK;
    if (!table_intern(&root->texts, *text, strlen(*text), &number))
        return fail_memory(error);
    *text = root->texts.keys.items[number].data;
    return S3CKPT_OK;
}

static s3ckpt_status take_policy(s3ckpt_root *root, s3ckpt_error *error)
{
    s3ckpt_options *options = &root->options;
    if (!options->policy && !options->keep)
        return S3CKPT_OK;
    TRY(options_copy(&root->policy, sizeof root->policy, options->policy, "s3ckpt_policy", error));
    if (options->keep && root->policy.keep && options->keep != root->policy.keep)
        return fail(error, S3CKPT_INVALID, "keep and policy->keep differ; give only one");
    if (options->keep)
        root->policy.keep = options->keep;
    options->policy = &root->policy;
    TRY(own_text(root, &root->policy.metric, error));
    return policy_check(&root->policy, error);
}

/* The root keeps the S3 options, since an export opens its destination with them. */
static s3ckpt_status take_s3_options(s3ckpt_root *root, s3ckpt_error *error)
{
    s3ckpt_s3_options *s3 = &root->s3;
    TRY(options_copy(s3, sizeof *s3, root->options.s3, "s3ckpt_s3_options", error));
    root->options.s3 = s3;
    const char **texts[] = {&s3->endpoint,          &s3->region,        &s3->profile,   &s3->access_key_id,
                            &s3->secret_access_key, &s3->session_token, &s3->ca_bundle, &s3->storage_class,
                            &s3->encryption,        &s3->kms_key_id};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        TRY(own_text(root, texts[i], error));
    return S3CKPT_OK;
}

static s3ckpt_status open_series(s3ckpt_root *root, const char *url, s3ckpt_error *error)
{
    s3ckpt_options *options = &root->options;
    struct series *series = &root->series;
    const char *name_template = options->name_template ? options->name_template : DEFAULT_TEMPLATE;
    TRY(template_check(name_template, error));
    TRY(take_policy(root, error));
    TRY(take_s3_options(root, error));
    if (!url)
        return fail(error, S3CKPT_INVALID, "the URL is NULL");
    *series = (struct series){.network = root->engine.network,
                              .log = &root->engine.log,
                              .timeout_seconds = options->timeout_seconds,
                              .policy = options->policy,
                              .run_id = root->ranks.run_id,
                              .highest_step = S3CKPT_NO_STEP};
    text_print(series->name_template, NAME_SIZE, "%s", name_template);
    options->name_template = series->name_template;
    TRY(store_open(&series->store, url, options->s3, series->log, error));
    series->store->watchdog = &root->engine.watchdog;
    if (series->store->ops->limit_writes)
        series->store->ops->limit_writes(
            series->store, store_write_share(options->world_size, options->rank == options->coordinator));
    return S3CKPT_OK;
}

static s3ckpt_status set_up(s3ckpt_root *root, const char *url, const s3ckpt_options *given,
                            s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(options_copy(&root->options, sizeof root->options, given, "s3ckpt_options", error));
    TRY(engine_init(&root->engine, &root->options, error));
    TRY(engine_enter(&root->engine, &cancel, error));
    /* The ranks meet first, so that one which fails further on leaves no other waiting in the collective. */
    TRY(ranks_join(&root->ranks, &root->options, &(struct call){.cancel = &cancel, .error = error}));
    TRY(engine_start(&root->engine, &root->options, error));
    TRY(open_series(root, url, error));
    return ranks_start(&root->ranks, root->series.store, &root->engine.log, error);
}

/* This waits for any thread that is still inside a read callback. */
static void *free_root(void *argument)
{
    s3ckpt_root *root = argument;
    saver_free(root->saver);
    engine_free(&root->engine);
    damage_forget_all(&root->series);
    buffer_free(&root->restored_warnings);
    table_free(&root->texts);
    free(root);
    return NULL;
}

static void tear_down(s3ckpt_root *root)
{
    ranks_close(&root->ranks);
    engine_stop(&root->engine);
    if (root->series.store)
        root->series.store->ops->close(root->series.store);
    if (!watchdog_is_inside(&root->engine.watchdog, WATCHED_READ_CALLBACK)) {
        free_root(root);
        return;
    }
    /* A save gave up on a hung callback. The memory that it may write is freed if it ever returns. */
    root->engine.log.message = NULL;
    workers_run_detached(free_root, root);
}

s3ckpt_status s3ckpt_open(s3ckpt_root **out, const char *url, const s3ckpt_options *options,
                          s3ckpt_error *error)
{
    s3ckpt_root *root = *out = calloc(1, sizeof *root);
    if (!root)
        return fail_memory(error);
    descriptors_reserve_standard();
    /* Jansson seeds itself on first use, and a child forked meanwhile would wait for the seed for ever. */
    fork_block();
    json_object_seed(0);
    fork_unblock();
    s3ckpt_status status = set_up(root, url, options, error);
    if (status) {
        tear_down(root);
        *out = NULL;
    }
    return status;
}

static s3ckpt_status end_saves(s3ckpt_root *root, struct cancel *cancel, s3ckpt_error *error)
{
    s3ckpt_status drained = root_await_saves(root, cancel, error);
    s3ckpt_status reaped = saver_reap(root->saver, NULL, error);
    saver_end_sweep(root->saver, cancel);
    return reaped ? reaped : drained;
}

s3ckpt_status s3ckpt_close(s3ckpt_root *root, s3ckpt_error *error)
{
    struct cancel cancel;
    if (root_enter(root, &cancel, NULL) != S3CKPT_OK)
        return S3CKPT_OK;
    s3ckpt_status status = end_saves(root, &cancel, error);
    tear_down(root);
    return status;
}

s3ckpt_status s3ckpt_relaunch(s3ckpt_root *root, const char *run_id, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    if (root->ranks.group || !run_id || !run_id_valid(run_id))
        return fail(error, S3CKPT_INVALID,
                    "a relaunch needs an id from s3ckpt_new_run_id, and a root with no collective");
    TRY(end_saves(root, &cancel, error));
    TRY(ranks_relaunch(&root->ranks, run_id, error));
    struct series *series = &root->series;
    series->timeline = series->rewind_asked_ms = 0;
    series->highest_step = S3CKPT_NO_STEP;
    *series->restored_name = '\0';
    return S3CKPT_OK;
}

bool s3ckpt_take_warning(s3ckpt_root *root, char *text, size_t size)
{
    struct cancel cancel;
    return root_enter(root, &cancel, NULL) == S3CKPT_OK && log_take_unheard(&root->engine.log, text, size);
}

s3ckpt_status s3ckpt_use_stream(s3ckpt_root *root, int device, void *stream, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    if (device < 0 || device >= DEVICE_LIMIT)
        return fail(error, S3CKPT_INVALID, "the device must be from 0 to %d", DEVICE_LIMIT - 1);
    return device_use_stream(root->engine.devices, device, stream, error);
}

s3ckpt_status root_enter(const s3ckpt_root *root, struct cancel *cancel, s3ckpt_error *error)
{
    return root ? engine_enter(&root->engine, cancel, error)
                : fail(error, S3CKPT_INVALID, "the root is NULL");
}

const s3ckpt_options *root_options(const s3ckpt_root *root)
{
    return &root->options;
}

struct log *root_log(s3ckpt_root *root)
{
    return &root->engine.log;
}

struct store *root_store(const s3ckpt_root *root)
{
    return root->series.store;
}

struct watchdog *root_watchdog(s3ckpt_root *root)
{
    return &root->engine.watchdog;
}

s3ckpt_status root_run_each(s3ckpt_root *root, size_t count, indexed_work *work, void *user,
                            const struct call *call)
{
    return workers_each(root->engine.network, count, work, user, call);
}
