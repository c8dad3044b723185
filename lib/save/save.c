/* These are the public calls that start a save. They run on the trainer's thread. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "format/manifest.h"
#include "root.h"
#include "save/capture.h"
#include "save/reserve.h"
#include "save/stream.h"
#include "series/choose.h"

static s3ckpt_status take_receipts(s3ckpt_job *job, const s3ckpt_save_options *options, s3ckpt_error *error)
{
    struct commit *commit = &job->commit;
    size_t ranks = (size_t)commit->world_size;
    if (options->upload_only || !options->receipts || options->receipt_count != ranks)
        return fail(error, S3CKPT_INVALID,
                    "a commit takes one receipt from each of the %zu ranks, and no upload_only", ranks);
    if (!array_reserve(&job->receipts, ranks))
        return fail_memory(error);
    memset(job->receipts.items, 0, ranks * sizeof *job->receipts.items);
    job->receipts.count = ranks;
    for (size_t i = 0; i < ranks; i++) {
        struct receipt receipt;
        if (!options->receipts[i] || !receipt_parse(options->receipts[i], &receipt) ||
            receipt.writer.rank >= ranks)
            return fail(error, S3CKPT_INVALID, "receipt %zu is not from a rank of this root", i);
        if (!i)
            memcpy(commit->save, receipt.save, SAVE_ID_SIZE);
        if (strcmp(receipt.save, commit->save) != 0 ||
            !save_id_is_native(receipt.save, commit->series->store->url, commit->name))
            return fail(error, S3CKPT_MISMATCH,
                        "the receipt of rank %" PRIu32 " is for another save, step or root",
                        receipt.writer.rank);
        if (job->receipts.items[receipt.writer.rank].save[0])
            return fail(error, S3CKPT_MISMATCH, "two receipts claim rank %" PRIu32, receipt.writer.rank);
        job->receipts.items[receipt.writer.rank] = receipt;
    }
    return S3CKPT_OK;
}

static bool commits_receipts(const s3ckpt_save_options *options)
{
    return options->receipts || options->receipt_count;
}

static s3ckpt_status take_options(s3ckpt_job *job, int64_t step, const s3ckpt_save_options *options,
                                  s3ckpt_error *error)
{
    struct commit *commit = &job->commit;
    const struct series *series = commit->series;
    int64_t lookalike;
    job->blocking = options->blocking;
    job->urgent = options->urgent;
    job->confirm = options->confirm;
    job->confirm_user = options->confirm_user;
    job->upload_only = options->upload_only;
    job->among_peers = !options->upload_only && !commits_receipts(options);
    commit->asked_ms = MAX(clock_wall_ms(), 1);
    job->rewind_asked_ms = options->rewind ? commit->asked_ms : 0;
    job->skip = options->if_exists == S3CKPT_SKIP;
    commit->publishes = job->among_peers ? is_coordinator(job->peers.ranks) : !job->upload_only;
    commit->replace = options->if_exists == S3CKPT_REPLACE;
    commit->named = options->name != NULL;
    commit->step = step;
    commit->incremental = job->engine->options->incremental && job->among_peers && !commit->named;
    commit->longest_chain = (size_t)job->engine->options->longest_chain;
    TRY(series_folder_name(series, step, options->name, commit->name, error));
    if (commit->named && name_to_step(series->name_template, commit->name, &lookalike))
        return fail(error, S3CKPT_INVALID,
                    "the name \"%s\" belongs to a step; save it as that step, or choose another name",
                    commit->name);
    if (step < S3CKPT_NO_STEP || (unsigned)options->if_exists > S3CKPT_REPLACE ||
        !(options->deadline_seconds >= 0))
        return fail(error, S3CKPT_INVALID, "the step, if_exists or deadline_seconds is out of range");
    if (options->deadline_seconds > 0)
        job->cancel.deadline = job->started + options->deadline_seconds;

    TRY(random_nonce(&commit->writer.nonce, error));
    save_id_make(series->run_id, job->peers.round, series->store->url, commit->name, commit->save);
    if (commits_receipts(options))
        TRY(take_receipts(job, options, error));
    if (!options->metadata)
        return S3CKPT_OK;
    TRY(metadata_check(options->metadata, error));
    commit->metadata = strdup(options->metadata);
    return commit->metadata ? S3CKPT_OK : fail_memory(error);
}

static s3ckpt_status prepare(s3ckpt_job *job, const s3ckpt_state *state, void *stream, s3ckpt_error *error)
{
    struct save_plan *plan = &job->plan;
    TRY(save_plan_make(plan, state, job->engine, job->spare.device, job->commit.incremental, error));
    TRY(reserve_blocks(job, error));
    job->shadow_budget = pool_spare_budget(job->engine->pool);
    job->stream.part_size = stream_part_size(job->engine, plan->bytes);
    job->batches = calloc(plan->batches.count + 1, sizeof *job->batches);
    if (!job->batches)
        return fail_memory(error);
    for (size_t i = 0; i < plan->batches.count; i++) {
        const struct batch_plan *planned = &plan->batches.items[i];
        job->batches[i] =
            (struct batch){.job = job, .plan = planned, .slices = plan->slices.items + planned->first_slice};
    }
    TRY(capture_follow(job, stream, error));
    TRY(reserve_place_batches(job, error));
    job->devices = plan->devices;
    job->early_devices = plan->early_devices;
    job->batch_count = plan->batches.count;
    job->early_batches = plan->early_batches;
    job->scan_count = plan->scans.count;
    return S3CKPT_OK;
}

/* The job starts with two owners: the saver's list and the commit thread. */
static s3ckpt_job *new_job(s3ckpt_root *root, uint32_t round)
{
    s3ckpt_job *job = malloc(sizeof *job);
    if (!job)
        return NULL;
    *job = (s3ckpt_job){.engine = &root->engine,
                        .saver = root->saver,
                        .interrupted = root->options.interrupted,
                        .user = root->options.user,
                        .process = root->engine.process,
                        .started = clock_now(),
                        .commit_task.run = job_run,
                        .among_peers = true,
                        .cancel.watchdog = &root->engine.watchdog,
                        .stop.parent = &job->cancel,
                        .owners = 2,
                        .commit = {.series = &root->series,
                                   .writer.rank = (uint32_t)root->ranks.rank,
                                   .world_size = root->ranks.world_size},
                        .peers = {.ranks = &root->ranks, .commit = &job->commit, .round = round},
                        .reporter = {.woken = PTHREAD_COND_INITIALIZER, .others.silent_rank = -1},
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER};
    s3ckpt_job **link = &root->saver->jobs;
    while (*link)
        link = &(*link)->next;
    *link = job;
    return job;
}

/* A save that is wrong from the start still goes to the commit thread, which tells the other ranks. */
static s3ckpt_status start(s3ckpt_job *job, int64_t step, const s3ckpt_state *state, void *stream,
                           const s3ckpt_save_options *given, struct cancel *cancel, s3ckpt_error *error)
{
    s3ckpt_save_options options;
    s3ckpt_status status = options_copy(&options, sizeof options, given, "s3ckpt_save_options", error);
    if (!status)
        status = take_options(job, step, &options, error);
    if (!status)
        status = reserve_find_spare(job, &options, error);
    if (!status)
        status = prepare(job, state, stream, error);
    if (!status && options.urgent)
        job_cancel_earlier(job);
    if (!status && job->spare_batches)
        status = capture_into_spare(job, stream, cancel, error);
    if (status)
        job_fail(job, error);
    job->saver->due = job->urgent ? job->started : job->cancel.deadline;
    job->report.blocked_seconds = clock_now() - job->started;
    reporter_init(job);
    capture_start(job);
    workers_submit(job->saver->commit, &job->commit_task);
    if (!status && job->blocking) {
        pthread_mutex_lock(&job->lock);
        job_await(job, NULL, cancel, NULL); /* The job's own result counts, even after an interrupt. */
        pthread_mutex_unlock(&job->lock);
        return s3ckpt_job_wait(job, 0, error);
    }
    if (!status)
        status = (job->spare.size ? capture_fence : capture_await_early)(job, stream, cancel, error);
    if (status)
        atomic_store(&job->reported, true);
    return status;
}

s3ckpt_status s3ckpt_save(s3ckpt_root *root, int64_t step, const s3ckpt_state *state, void *stream,
                          const s3ckpt_save_options *options, s3ckpt_job **out, s3ckpt_error *error)
{
    struct cancel cancel;
    if (out)
        *out = NULL;
    TRY(root_enter(root, &cancel, error));
    /* Even a call that fails is counted, to keep the ranks in step. Only one rank commits receipts. */
    s3ckpt_save_options known;
    uint32_t round = root->ranks.saves;
    root->ranks.saves += options_copy(&known, sizeof known, options, "", NULL) || !commits_receipts(&known);
    if (!root->saver && !(root->saver = saver_new(root->options.threads)))
        return fail_threads(error);
    s3ckpt_job *job = new_job(root, round);
    if (!job)
        return fail_memory(error);
    s3ckpt_error own;
    if (start(job, step, state, stream, options, &cancel, &own) != S3CKPT_OK)
        return error_copy(error, &own);
    if (out) {
        atomic_fetch_add(&job->owners, 1);
        *out = job;
    }
    return saver_reap(root->saver, job, error);
}
