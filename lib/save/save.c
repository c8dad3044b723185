#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/random.h"
#include "format/manifest.h"
#include "pipeline/pool.h"
#include "save/capture.h"
#include "save/saver.h"

static s3ckpt_status take_receipts(s3ckpt_job *job, const s3ckpt_save_options *options, s3ckpt_error *error)
{
    struct commit *commit = &job->commit;
    size_t ranks = (size_t)job->root->options.world_size;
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
            !save_id_is_native(receipt.save, job->root->store->url, commit->name))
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
    s3ckpt_root *root = job->root;
    struct commit *commit = &job->commit;
    int64_t lookalike;
    job->blocking = options->blocking;
    job->upload_only = options->upload_only;
    job->among_peers = !options->upload_only && !commits_receipts(options);
    commit->asked_ms = MAX(clock_wall_ms(), 1);
    job->rewind_asked_ms = options->rewind ? commit->asked_ms : 0;
    job->skip = options->if_exists == S3CKPT_SKIP;
    commit->replace = options->if_exists == S3CKPT_REPLACE;
    commit->named = options->name != NULL;
    commit->step = step;
    TRY(root_name(root, step, options->name, commit->name, error));
    if (commit->named && name_to_step(root->name_template, commit->name, &lookalike))
        return fail(error, S3CKPT_INVALID,
                    "the name \"%s\" belongs to a step; save it as that step, or choose another name",
                    commit->name);
    if (step < S3CKPT_NO_STEP || (unsigned)options->if_exists > S3CKPT_REPLACE ||
        !(options->deadline_seconds >= 0))
        return fail(error, S3CKPT_INVALID, "the step, if_exists or deadline_seconds is out of range");
    if (options->deadline_seconds > 0)
        job->cancel.deadline = job->started + options->deadline_seconds;

    char nonce[9];
    TRY(random_hex(nonce, sizeof nonce - 1, error));
    commit->nonce = (uint32_t)strtoul(nonce, NULL, 16);
    save_id_make(root->run_id, commit->round, root->store->url, commit->name, commit->save);
    if (commits_receipts(options))
        TRY(take_receipts(job, options, error));
    if (!options->metadata)
        return S3CKPT_OK;
    TRY(metadata_check(options->metadata, error));
    commit->metadata = strdup(options->metadata);
    return commit->metadata ? S3CKPT_OK : fail_memory(error);
}

/* Room for the whole shard lets the trainer go on sooner. A caller that waits anyway needs only a window of
 * it. */
static s3ckpt_status reserve(s3ckpt_root *root, const struct save_plan *plan, bool blocking, size_t *blocks,
                             struct buffer *warnings, s3ckpt_error *error)
{
    size_t window =
        stream_window(root, stream_part_size(root, plan->bytes), (size_t)root->options.connections);
    size_t wanted = blocking ? MIN(plan->batches.count, window) : plan->batches.count;
    int device = plan->devices ? __builtin_ctzll(plan->devices) : DEVICE_HOST;
    return pool_reserve(root->pool, wanted, device, blocks, warnings, error);
}

static s3ckpt_status prepare(s3ckpt_job *job, const s3ckpt_state *state, void *stream, s3ckpt_error *error)
{
    s3ckpt_root *root = job->root;
    struct save_plan *plan = &job->plan;
    TRY(save_plan_make(plan, state, root->devices, &root->options, pool_block_size(root->pool), error));
    TRY(reserve(root, plan, job->blocking, &job->pool_blocks, &job->commit.warnings, error));
    job->stream.part_size = stream_part_size(root, plan->bytes);
    job->batches = calloc(plan->batches.count + 1, sizeof *job->batches);
    if (!job->batches)
        return fail_memory(error);
    for (size_t i = 0; i < plan->batches.count; i++) {
        const struct batch_plan *planned = &plan->batches.items[i];
        job->batches[i] =
            (struct batch){.job = job, .plan = planned, .slices = plan->slices.items + planned->first_slice};
    }
    job->devices = plan->devices;
    TRY(capture_follow(job, stream, error));
    job->batch_count = plan->batches.count;
    job->early_batches = plan->early_batches;
    job->scan_count = plan->scans.count;
    return S3CKPT_OK;
}

/* Owned by the saver's list and by the finisher. */
static s3ckpt_job *new_job(s3ckpt_root *root, uint32_t round, const struct cancel *enter)
{
    s3ckpt_job *job = malloc(sizeof *job);
    if (!job)
        return NULL;
    *job = (s3ckpt_job){.root = root,
                        .saver = root->saver,
                        .interrupted = enter->interrupted,
                        .user = enter->user,
                        .process = root->process,
                        .among_peers = true,
                        .started = clock_now(),
                        .cancel.watchdog = &root->watchdog,
                        .stop.parent = &job->cancel,
                        .owners = 2,
                        .commit = {.root = root, .round = round},
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER};
    s3ckpt_job **link = &root->saver->jobs;
    while (*link)
        link = &(*link)->next;
    *link = job;
    return job;
}

/* A save that is wrong from the start still goes to the finisher, which tells the other ranks. */
static s3ckpt_status start(s3ckpt_job *job, int64_t step, const s3ckpt_state *state, void *stream,
                           const s3ckpt_save_options *given, struct cancel *cancel, s3ckpt_error *error)
{
    s3ckpt_save_options options;
    s3ckpt_status status = options_copy(&options, sizeof options, given, "s3ckpt_save_options", error);
    if (!status)
        status = take_options(job, step, &options, error);
    if (!status)
        status = prepare(job, state, stream, error);
    if (!status && options.urgent)
        job_cancel_earlier(job);
    if (status) {
        job_fail(job, error);
        job->devices = job->plan.early_devices = 0;
    }
    job->report.blocked_seconds = clock_now() - job->started;
    s3ckpt_status started = capture_start(job, stream, cancel, status ? NULL : error);
    if (!status && !started && job->blocking) {
        pthread_mutex_lock(&job->lock);
        job_await(job, job_has_ended, cancel, NULL); /* after an interrupt too, the job's own result counts */
        pthread_mutex_unlock(&job->lock);
        return s3ckpt_job_wait(job, 0, error);
    }
    status = status ? status : started;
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
    /* Whatever goes wrong, the ranks' counts stay in step. A commit of receipts is one rank's call alone. */
    s3ckpt_save_options known;
    uint32_t round = root->saves;
    root->saves += options_copy(&known, sizeof known, options, "", NULL) || !commits_receipts(&known);
    TRY(saver_start(root, error));
    s3ckpt_job *job = new_job(root, round, &cancel);
    if (!job)
        return fail_memory(error);
    s3ckpt_error own;
    if (start(job, step, state, stream, options, &cancel, &own) != S3CKPT_OK)
        return error_copy(error, &own);
    if (out) {
        atomic_fetch_add(&job->owners, 1);
        *out = job;
    }
    return saver_reap(root, job, error);
}

s3ckpt_status s3ckpt_reserve(s3ckpt_root *root, const s3ckpt_state *state, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    struct save_plan plan;
    struct buffer warnings = {0};
    size_t blocks;
    s3ckpt_status status =
        save_plan_make(&plan, state, root->devices, &root->options, pool_block_size(root->pool), error);
    if (!status)
        status = reserve(root, &plan, false, &blocks, &warnings, error);
    buffer_free(&warnings);
    save_plan_free(&plan);
    return status;
}
