#include <stdlib.h>

#include "base/clock.h"
#include "commit/peers.h"
#include "notes/notes.h"
#include "retain/retain.h"
#include "save/capture.h"
#include "survey/timeline.h"

#define MAKE_ROOM_SECONDS 60.0

struct finish {
    s3ckpt_job *job;
    struct peers peers;
    bool index_sent;
    double uploaded;
};

static struct writer_id writer_of(const s3ckpt_job *job)
{
    return (struct writer_id){(uint32_t)job->root->options.rank, job->commit.nonce};
}

/* Waits until every stage is idle, or the job has failed, or `seconds` have passed, which makes it false. */
static bool await_stages(s3ckpt_job *job, double seconds, bool unless_failed)
{
    double end = clock_now() + seconds;
    pthread_mutex_lock(&job->lock);
    bool waiting;
    while ((waiting = job->tasks && !(unless_failed && job->error.status)) && clock_now() < end)
        clock_wait(&job->changed, &job->lock, end - clock_now());
    pthread_mutex_unlock(&job->lock);
    return !waiting;
}

static s3ckpt_status job_status(s3ckpt_job *job, s3ckpt_error *error)
{
    pthread_mutex_lock(&job->lock);
    s3ckpt_status status = job->error.status ? error_copy(error, &job->error) : S3CKPT_OK;
    pthread_mutex_unlock(&job->lock);
    return status;
}

static s3ckpt_status put_index(struct finish *finish, const uint64_t *sizes, struct receipt *receipt,
                               const struct call *call)
{
    s3ckpt_job *job = finish->job;
    const struct commit *commit = &job->commit;
    struct index_summary summary = {commit->step,
                                    (uint32_t)job->root->options.world_size,
                                    (uint64_t)((finish->uploaded - job->started) * 1e6),
                                    sizes,
                                    job->stream.objects.count,
                                    job->plan.features};
    struct buffer index = {0};
    *receipt = (struct receipt){.writer = writer_of(job)};
    text_print(receipt->save, SAVE_ID_SIZE, "%s", commit->save);
    s3ckpt_status status = save_plan_write_index(&job->plan, &summary, &index, &receipt->head, call->error);
    receipt->index_size = index.size;
    finish->index_sent = !status;
    if (!status)
        status =
            store_put_bytes(job->root->store, key_index(commit->name, commit->save, receipt->writer).text,
                            index.data, index.size, call);
    buffer_free(&index);
    return status;
}

static s3ckpt_status upload(struct finish *finish, struct receipt *receipt, const struct call *call)
{
    s3ckpt_job *job = finish->job;
    if (job->rewind_asked_ms)
        atomic_store(&job->root->rewind_asked_ms, job->rewind_asked_ms);
    TRY(job_status(job, call->error));
    job->commit.publishes = job->among_peers ? root_coordinates(job->root) : !job->upload_only;
    if (job->among_peers)
        TRY(peers_begin(&finish->peers, call->error));
    TRY(commit_precheck(&job->commit, call));
    stream_open(job);
    while (!await_stages(job, 2 * notes_slowest_poll(job->root), true) && job_going(job))
        if (job->among_peers)
            TRY(peers_poll(&finish->peers, call));
    TRY(job_status(job, call->error));
    if (job->stream.next_batch != job->batch_count || job->stream.parts_pending || job->stream.filling)
        return fail(call->error, S3CKPT_IO_ERROR, "the upload ended early, which is a bug in s3ckpt");
    capture_end(job);

    uint64_t *sizes;
    s3ckpt_status status = stream_complete(job, &sizes, call);
    finish->uploaded = clock_now();
    if (!status && job->bytes_done < job->plan.bytes) /* chunks of zeros are in no part */
        log_progress(&job->root->log, &job->bytes_done, job->plan.bytes - job->bytes_done, job->plan.bytes);
    if (!status)
        status = put_index(finish, sizes, receipt, call);
    free(sizes);
    return status;
}

static s3ckpt_status save(struct finish *finish, const struct call *call)
{
    s3ckpt_job *job = finish->job;
    struct receipt receipt;
    TRY(upload(finish, &receipt, call));
    if (job->among_peers)
        return peers_commit(&finish->peers, &receipt, call);
    if (job->upload_only) {
        job->receipt = receipt_text(&receipt);
        return S3CKPT_OK;
    }
    if (!array_push(&job->receipts, receipt))
        return fail_memory(call->error);
    return commit_publish(&job->commit, job->receipts.items, job->receipts.count, call);
}

/* Deletes this rank's objects, which nothing can come to refer to. What fails is left to the sweep. */
static void discard(const struct finish *finish)
{
    const s3ckpt_job *job = finish->job;
    const struct commit *commit = &job->commit;
    size_t objects = job->stream.open ? job->stream.objects.count : 0, count = 0;
    struct key *keys = calloc(objects + 2, sizeof *keys);
    const char **texts = calloc(objects + 2, sizeof *texts);
    if (keys && texts) {
        for (; count < objects; count++)
            keys[count] = key_data(commit->name, commit->save, writer_of(job), (uint32_t)count);
        if (finish->index_sent)
            keys[count++] = key_index(commit->name, commit->save, writer_of(job));
        if (commit->catalog_sent)
            keys[count++] = key_catalog(commit->name, commit->save, commit->nonce);
    }
    for (size_t i = 0; i < count; i++)
        texts[i] = keys[i].text;
    struct cancel brief = {.deadline = clock_now() + LAST_WORDS_SECONDS / 2};
    s3ckpt_error error;
    if (count)
        job->root->store->ops->remove(job->root->store, texts, count,
                                      &(struct call){.cancel = &brief, .error = &error});
    free(texts);
    free(keys);
}

/* Pruning follows commits, so without this a store that once filled up would stay full. */
static void recover_from_full(struct finish *finish, s3ckpt_error *failure)
{
    const s3ckpt_job *job = finish->job;
    const struct commit *commit = &job->commit;
    /* The job's own cancel has fired. */
    struct cancel cancel = {.deadline =
                                clock_now() + MIN(job->root->options.timeout_seconds, MAKE_ROOM_SECONDS)};
    if (job->stop.deadline)
        cancel.deadline = MIN(cancel.deadline, job->stop.deadline);
    s3ckpt_error told = *failure;
    if (root_coordinates(job->root))
        retain_after_full(job->root, commit->name, job->among_peers && !commit->exposed ? commit->save : NULL,
                          failure, &cancel);
    /* The first note of this failure may have found no room. */
    if (job->among_peers)
        peers_fail(&finish->peers, &told);
}

static void committed(struct finish *finish, const struct call *call)
{
    s3ckpt_job *job = finish->job;
    s3ckpt_root *root = job->root;
    struct commit *commit = &job->commit;
    if (!commit->named) {
        timeline_join(root, commit->place.timeline);
        atomic_store(&root->rewind_asked_ms, 0);
    }
    log_print(&root->log, S3CKPT_LOG_INFO, "committed %s/%s", root->store->url, commit->name);
    if (commit->publishes && retain_after_commit(root, commit->name, &commit->warnings, call) != S3CKPT_OK)
        log_warn(&root->log, &commit->warnings,
                 "%s is committed, but pruning failed; the next prune will catch up: %s", commit->name,
                 call->error->message);
}

static void end(struct finish *finish, double decided, const s3ckpt_error *failure)
{
    s3ckpt_job *job = finish->job;
    s3ckpt_report *report = &job->report;
    bool skipped = failure && failure->status == S3CKPT_EXISTS && job->skip;
    pthread_mutex_lock(&job->lock);
    job->error = (s3ckpt_error){0};
    if (failure && !skipped) {
        job->error = *failure;
        if (job->root->options.world_size > 1)
            error_prepend(&job->error, " on rank %d: ", failure->rank);
        error_prepend(&job->error, "save of %s %s%s", job->commit.name[0] ? job->commit.name : "a checkpoint",
                      failure->status == S3CKPT_IN_DOUBT ? "has no known outcome, after a failure" : "failed",
                      job->root->options.world_size > 1 ? "" : ": ");
    }
    report->name = job->commit.name;
    report->step = job->commit.step;
    report->skipped = skipped;
    report->bytes = failure ? 0 : job->plan.bytes;
    report->stored_bytes = failure ? 0 : job->stream.stored_bytes;
    report->requests = atomic_load(&job->traffic.requests);
    report->retries = atomic_load(&job->traffic.retries);
    report->seconds = clock_now() - job->started;
    report->transfer_seconds = (finish->uploaded ? finish->uploaded : decided) - job->started;
    report->commit_seconds = decided - job->started - report->transfer_seconds;
    report->ranks = job->commit.upload_seconds;
    report->warnings = buffer_text(&job->commit.warnings);
    report->receipt = job->receipt.text;
    if (!job->detached) {
        save_plan_free(&job->plan);
        free(job->batches);
    }
    job->ended = true;
    pthread_cond_broadcast(&job->changed);
    pthread_mutex_unlock(&job->lock);
}

void finish_run(struct task *task)
{
    s3ckpt_job *job = CONTAINER_OF(task, s3ckpt_job, finish_task);
    s3ckpt_root *root = job->root;
    struct finish finish = {.job = job, .peers.commit = &job->commit};
    s3ckpt_error error;
    struct call call = {&job->stop, &job->traffic, &error};
    pulse_start(root->pulse);
    s3ckpt_status status = save(&finish, &call);
    double decided = clock_now();
    if (status) {
        /* A stage's own failure is the cause of whatever it cancelled here. */
        job_fail(job, &error);
        job_status(job, &error);
        if (error.rank < 0)
            error.rank = root->options.rank;
        if (job->among_peers)
            peers_fail(&finish.peers, &error);
        while (!await_stages(job, CANCEL_POLL_SECONDS, false) && !capture_detach(job)) {
        }
        capture_end(job);
    }
    stream_end(job);
    if (status && !job->commit.exposed)
        discard(&finish);
    if (status && store_is_full(&error))
        recover_from_full(&finish, &error);
    if (!status && !job->upload_only)
        committed(&finish, &call);
    pulse_stop(root->pulse);
    peers_end(&finish.peers);
    end(&finish, decided, status ? &error : NULL);
    job_release(job);
}
