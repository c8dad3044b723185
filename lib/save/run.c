/* The commit thread takes a root's saves one at a time, and does the work that each state calls for. */
#include <stdlib.h>
#include <string.h>

#include "ranks/notes.h"
#include "retain/retain.h"
#include "save/capture.h"
#include "save/schedule.h"
#include "save/stream.h"
#include "series/timeline.h"
#include "store/deletion.h"

#define MAKE_ROOM_SECONDS 60.0

/*
 * Waits until the pipeline is idle, or with `unless_failed` until the job fails. Returns false if time runs
 * out.
 */
static bool await_pipeline(s3ckpt_job *job, double seconds, bool unless_failed)
{
    double end = clock_now() + seconds;
    LOCKED(&job->lock);
    bool waiting;
    while ((waiting = job->tasks && !(unless_failed && job->error.status)) && clock_now() < end)
        clock_wait(&job->changed, &job->lock, end - clock_now());
    return !waiting;
}

static s3ckpt_status job_status(s3ckpt_job *job, s3ckpt_error *error)
{
    LOCKED(&job->lock);
    return job->error.status ? error_copy(error, &job->error) : S3CKPT_OK;
}

static s3ckpt_status find_bases(s3ckpt_job *job, const struct call *call)
{
    struct commit *commit = &job->commit;
    struct saver *saver = job->saver;
    if (commit->publishes)
        commit_choose_bases(commit, &saver->last.head, &saver->last.manifest, call);
    TRY(peers_share_base_choice(&job->peers, call));
    if (reuse_load(&job->reuse, commit, &saver->last, call) && job_going(job))
        log_warn(commit->series->log, &commit->warnings, "rank %d writes its part of %s whole: %s",
                 job->peers.ranks->rank, commit->name, call->error->message);
    shadows_assign(&saver->shadows, &job->plan, job->shadow_budget);
    return S3CKPT_OK;
}

static s3ckpt_status admit(s3ckpt_job *job, const struct call *call)
{
    if (job->rewind_asked_ms)
        atomic_store(&job->commit.series->rewind_asked_ms, job->rewind_asked_ms);
    TRY(job_status(job, call->error));
    if (job->among_peers)
        TRY(peers_begin(&job->peers, call->error));
    TRY(commit_admit(&job->commit, call));
    return job->commit.incremental ? find_bases(job, call) : S3CKPT_OK;
}

static s3ckpt_status confirm(s3ckpt_job *job, s3ckpt_error *error)
{
    s3ckpt_error reason = {0};
    watchdog_enter(&job->engine->watchdog, WATCHED_CONFIRM_CALLBACK);
    s3ckpt_status status = job->confirm(job->confirm_user, &reason);
    watchdog_leave(&job->engine->watchdog, WATCHED_CONFIRM_CALLBACK);
    if (!status)
        return S3CKPT_OK;
    return fail(error, status, "%.*s", (int)sizeof reason.message - 1,
                reason.message[0] ? reason.message : "the confirm callback refused it");
}

static s3ckpt_status await_uploads(s3ckpt_job *job, const struct call *call)
{
    const struct stream *stream = &job->stream;
    while (!await_pipeline(job, 2 * notes_slowest_poll(job->peers.ranks), true) && job_going(job))
        if (job->among_peers)
            TRY(peers_poll(&job->peers, call));
    TRY(job_status(job, call->error));
    if (stream->next_batch != job->batch_count || stream->waiting.count || stream->filling)
        return fail(call->error, S3CKPT_IO_ERROR, "the upload ended early, which is a bug in s3ckpt");
    capture_end(job);
    return job->confirm ? confirm(job, call->error) : S3CKPT_OK;
}

static s3ckpt_status write_index(s3ckpt_job *job, s3ckpt_error *error)
{
    struct commit *commit = &job->commit;
    uint64_t *sizes = stream_object_sizes(job);
    if (!sizes)
        return fail_memory(error);
    struct index_summary summary = {.step = commit->step,
                                    .world_size = (uint32_t)commit->world_size,
                                    .upload_micros = (uint64_t)((clock_now() - job->started) * 1e6),
                                    .object_sizes = sizes,
                                    .object_count = job->stream.objects.count,
                                    .features = job->plan.features};
    job->receipt.writer = commit->writer;
    memcpy(job->receipt.save, commit->save, SAVE_ID_SIZE);
    s3ckpt_status status =
        save_plan_write_index(&job->plan, &job->reuse, summary, &commit->index, &job->receipt.head, error);
    job->receipt.index_size = commit->index.size;
    free(sizes);
    return status;
}

static s3ckpt_status put_index(void *user, const struct call *call)
{
    const struct commit *commit = user;
    return store_put_bytes(commit->series->store, key_index(commit->name, commit->save, commit->writer).text,
                           commit->index.data, commit->index.size, call);
}

/* Nothing refers to the objects yet, so they may land in any order. A lone rank sends its catalog too. */
static s3ckpt_status store_index(s3ckpt_job *job, const struct call *call)
{
    struct commit *commit = &job->commit;
    struct side_task index, catalog = {0};
    TRY(write_index(job, call->error));
    if (job->among_peers && commit->world_size == 1) {
        TRY(commit_gather(commit, &job->receipt, 1, call));
        side_start(&catalog, job->engine->network, commit_put_catalog, commit, call);
    }
    side_start(&index, job->engine->network, put_index, commit, call);
    s3ckpt_status status = stream_complete(job, call);
    job->uploaded = clock_now();
    TRY(side_finish(&catalog, side_finish(&index, status, call->error), call->error));

    /* Chunks of zeros and unchanged ones are in no part, so no upload has counted them. */
    if (job->bytes_done < job->plan.bytes)
        log_progress(&job->engine->log, &job->bytes_done, job->plan.bytes - job->bytes_done, job->plan.bytes);
    if (job->upload_only)
        job->receipt_text = receipt_text(&job->receipt);
    return S3CKPT_OK;
}

static s3ckpt_status commit(s3ckpt_job *job, const struct call *call)
{
    if (job->among_peers)
        return peers_commit(&job->peers, &job->receipt, call);
    if (!array_push(&job->receipts, job->receipt))
        return fail_memory(call->error);
    TRY(commit_gather(&job->commit, job->receipts.items, job->receipts.count, call));
    return commit_publish(&job->commit, call);
}

/* The save has succeeded by now, so a failure here is only a warning. */
static s3ckpt_status prune(s3ckpt_job *job, const struct call *call)
{
    struct commit *commit = &job->commit;
    struct series *series = commit->series;
    if (!commit->named) {
        timeline_join(series, commit->place.timeline);
        atomic_store(&series->rewind_asked_ms, 0);
    }
    log_print(series->log, S3CKPT_LOG_INFO, "committed %s/%s", series->store->url, commit->name);
    commit_release_hold(commit, call->traffic);
    bool sweep = false;
    if (commit->publishes && retain_after_commit(series, commit->name, &commit->published, &sweep,
                                                 &commit->warnings, call) != S3CKPT_OK)
        log_warn(series->log, &commit->warnings,
                 "%s is committed, but pruning failed; the next prune will catch up: %s", commit->name,
                 call->error->message);
    if (sweep && !job->urgent)
        saver_start_sweep(job->saver, series);
    if (commit->incremental)
        last_commit_take(&job->saver->last, commit, &job->receipt);
    return S3CKPT_OK;
}

/* Deletes this rank's objects. Whatever cannot be deleted now is left to the sweep. */
static void discard(const s3ckpt_job *job)
{
    const struct commit *commit = &job->commit;
    struct deletion deletion = {0};
    for (size_t i = 0; job->stream.parts_ended && i < job->stream.objects.count; i++)
        deletion_add(&deletion, key_data(commit->name, commit->save, commit->writer, (uint32_t)i).text);
    if (job->receipt.index_size)
        deletion_add(&deletion, key_index(commit->name, commit->save, commit->writer).text);
    if (commit->catalog_sent)
        deletion_add(&deletion, key_catalog(commit->name, commit->save, commit->writer.nonce).text);
    deletion_run(&deletion, commit->series->store, BRIEF_CALL(TIDY_UP_SECONDS / 2, NULL, NULL));
}

/* Pruning follows commits, so without this a store that once filled up would stay full. */
static void make_room(s3ckpt_job *job, s3ckpt_error *failure)
{
    const struct commit *commit = &job->commit;
    /* The job's own cancel has fired, so only its deadline carries over. */
    struct cancel cancel = {.deadline =
                                clock_now() + MIN(commit->series->timeout_seconds, MAKE_ROOM_SECONDS)};
    if (job->stop.deadline)
        cancel.deadline = MIN(cancel.deadline, job->stop.deadline);
    s3ckpt_error told = *failure;
    if (is_coordinator(job->peers.ranks))
        retain_after_full(commit->series, commit->name,
                          job->among_peers && !commit->exposed ? commit->save : NULL, failure, &cancel);
    /* The first note of this failure may have found no room. */
    if (job->among_peers)
        peers_fail(&job->peers, &told);
}

/* The call's error holds the failure, and still holds it afterwards. */
static s3ckpt_status clean_up(s3ckpt_job *job, const struct call *call)
{
    s3ckpt_error *failure = call->error;
    /* If the pipeline failed first, that is the cause of whatever it cancelled on this thread. */
    job_fail(job, failure);
    job_status(job, failure);
    if (failure->rank < 0)
        failure->rank = job->peers.ranks->rank;
    if (job->among_peers)
        peers_fail(&job->peers, failure);
    while (!await_pipeline(job, CANCEL_POLL_SECONDS, false) && !capture_detach(job)) {
    }
    capture_end(job);
    stream_end(job);
    if (!job->commit.exposed) {
        discard(job);
        commit_release_hold(&job->commit, NULL);
    }
    if (store_is_full(failure))
        make_room(job, failure);
    return S3CKPT_OK;
}

static uint64_t overlapped_bytes(const struct save_plan *plan)
{
    uint64_t bytes = 0;
    FOR_EACH (const struct slice, slice, plan->slices)
        if (slice->source->phase == PHASE_DEVICE && !slice->probe)
            bytes += slice->chunk.raw_size;
    return bytes;
}

/* Hold the lock. `failure` is NULL if the save succeeded. */
static void write_result(s3ckpt_job *job, const s3ckpt_error *failure)
{
    s3ckpt_report *report = &job->report;
    bool skipped = failure && failure->status == S3CKPT_EXISTS && job->skip;
    job->error = (s3ckpt_error){0};
    if (failure && !skipped) {
        bool alone = job->commit.world_size == 1;
        job->error = *failure;
        if (!alone)
            error_prepend(&job->error, " on rank %d: ", failure->rank);
        error_prepend(&job->error, "save of %s %s%s", job->commit.name[0] ? job->commit.name : "a checkpoint",
                      failure->status == S3CKPT_IN_DOUBT ? "has no known outcome, after a failure" : "failed",
                      alone ? ": " : "");
    }
    report->name = job->commit.name;
    report->step = job->commit.step;
    report->skipped = skipped;
    report->bytes = failure ? 0 : job->plan.bytes;
    report->stored_bytes = failure ? 0 : job->stream.stored_bytes;
    report->overlapped_bytes = failure || job->blocking ? 0 : overlapped_bytes(&job->plan);
    report->requests = atomic_load(&job->traffic.requests);
    report->retries = atomic_load(&job->traffic.retries);
    report->seconds = clock_now() - job->started;
    report->transfer_seconds = (job->uploaded ? job->uploaded : job->decided) - job->started;
    report->commit_seconds = job->decided - job->started - report->transfer_seconds;
    report->ranks = job->commit.upload_seconds;
    report->warnings = buffer_text(&job->commit.warnings);
    report->receipt = job->receipt_text.text;
    report->failed = failure && !skipped;
    limits_report(job, !failure);
}

void job_run(struct task *task)
{
    static s3ckpt_status (*const work[JOB_ENDED])(s3ckpt_job *, const struct call *) = {
        [JOB_ADMITTING] = admit,   [JOB_UPLOADING] = await_uploads, [JOB_STORING_INDEX] = store_index,
        [JOB_COMMITTING] = commit, [JOB_PRUNING] = prune,           [JOB_FAILING] = clean_up};
    s3ckpt_job *job = CONTAINER_OF(task, s3ckpt_job, commit_task);
    s3ckpt_error error;
    s3ckpt_status status = S3CKPT_OK;
    bool failed = false;
    heartbeat_start(job->peers.ranks->heartbeat);
    reporter_start(job);
    pthread_mutex_lock(&job->lock);
    for (enum job_state state; (state = job_next_state(job, status)) != JOB_ENDED;) {
        job->state = state;
        job_schedule(job);
        pthread_mutex_unlock(&job->lock);
        status = work[state](job, &(struct call){&job->stop, &job->traffic, &error});
        failed |= status != S3CKPT_OK;
        if (state <= JOB_COMMITTING)
            job->decided = clock_now();
        pthread_mutex_lock(&job->lock);
    }
    heartbeat_stop(job->peers.ranks->heartbeat);
    reporter_stop(job);
    write_result(job, failed ? &error : NULL);
    stream_end(job);
    peers_end(&job->peers);
    commit_end(&job->commit);
    reuse_free(&job->reuse);
    if (!job->detached)
        job_free_plan(job);
    job->state = JOB_ENDED;
    pthread_cond_broadcast(&job->changed);
    pthread_mutex_unlock(&job->lock);
    job_release(job);
}
