#include "save/saver.h"

#include <stdlib.h>

#include "retain/retain.h"
#include "root.h"
#include "save/capture.h"

struct saver *saver_new(int copy_threads)
{
    struct saver *saver = malloc(sizeof *saver);
    if (!saver)
        return NULL;
    *saver = (struct saver){.capture = workers_new("s3ckpt-capture", 1, false),
                            .gpu_wait = workers_new("s3ckpt-gpu-wait", 1, false),
                            .commit = workers_new("s3ckpt-commit", 1, false),
                            .sweep = workers_new("s3ckpt-sweep", 1, true),
                            .reporter = workers_new("s3ckpt-progress", 1, false),
                            .copiers = workers_new("s3ckpt-copy", copy_threads, false)};
    if (saver->capture && saver->gpu_wait && saver->commit && saver->sweep && saver->reporter &&
        saver->copiers)
        return saver;
    saver_free(saver);
    return NULL;
}

void saver_free(struct saver *saver)
{
    if (!saver)
        return;
    workers_free(saver->commit);
    workers_free(saver->sweep);
    workers_free(saver->reporter);
    workers_free(saver->capture);
    workers_free(saver->gpu_wait);
    workers_free(saver->copiers);
    last_commit_free(&saver->last);
    shadows_free(&saver->shadows);
    free(saver);
}

static void sweep(struct task *task)
{
    struct saver *saver = CONTAINER_OF(task, struct saver, sweep_task);
    s3ckpt_error error;
    s3ckpt_status status = retain_sweep(saver->swept, &(struct call){&saver->stop_sweeping, NULL, &error});
    if (status && atomic_load(&saver->stop_sweeping.requested))
        log_print(saver->swept->log, saver->due ? S3CKPT_LOG_INFO : S3CKPT_LOG_WARNING,
                  "%s was closed before the remains of unfinished saves were swept; `s3ckpt prune` sweeps "
                  "them however long it takes",
                  saver->swept->store->url);
    else if (status)
        log_print(saver->swept->log, S3CKPT_LOG_WARNING,
                  "the remains of unfinished saves could not be swept; the next sweep will catch up: %s",
                  error.message);
    atomic_store(&saver->sweeping, false);
}

void saver_start_sweep(struct saver *saver, struct series *series)
{
    if (atomic_exchange(&saver->sweeping, true))
        return;
    saver->swept = series;
    saver->sweep_task.run = sweep;
    workers_submit(saver->sweep, &saver->sweep_task);
}

void saver_end_sweep(struct saver *saver, struct cancel *cancel)
{
    if (!saver)
        return;
    struct cancel due = {.deadline = saver->due, .parent = cancel};
    struct cancel patience = {.deadline = clock_now() + TIDY_UP_SECONDS, .parent = &due};
    for (; atomic_load(&saver->sweeping) || atomic_load(&saver->reporters); clock_sleep(0.001))
        if (cancel_check(&patience, NULL) != S3CKPT_OK)
            cancel_request(&saver->stop_sweeping);
    if (saver)
        atomic_store(&saver->stop_sweeping.requested, false);
}

static s3ckpt_job *first_job(const struct saver *saver)
{
    return saver ? saver->jobs : NULL;
}

s3ckpt_status root_await_saves(s3ckpt_root *root, struct cancel *cancel, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    for (s3ckpt_job *job = first_job(root->saver); job; job = job->next) {
        if (status)
            s3ckpt_job_cancel(job);
        pthread_mutex_lock(&job->lock);
        s3ckpt_status waited = job_await(job, NULL, status ? NULL : cancel, error);
        pthread_mutex_unlock(&job->lock);
        status = status ? status : waited;
    }
    return status;
}

static bool has_unreported_failure(s3ckpt_job *job)
{
    s3ckpt_status status = job->error.status;
    bool asked_for =
        atomic_load(&job->cancelled_by_caller) && (status == S3CKPT_CANCELLED || status == S3CKPT_IN_DOUBT);
    return status && !asked_for && !atomic_load(&job->reported);
}

s3ckpt_status saver_reap(struct saver *saver, const s3ckpt_job *before, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    for (s3ckpt_job *job; (job = first_job(saver)) && job != before && s3ckpt_job_done(job);
         job_release(job)) {
        saver->jobs = job->next;
        if (has_unreported_failure(job) && status)
            error_append(error, "\nThe save of %s failed too.", job->commit.name);
        else if (has_unreported_failure(job))
            status = error_copy(error, &job->error);
    }
    return status;
}

s3ckpt_status s3ckpt_flush(s3ckpt_root *root, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    for (s3ckpt_job *job = first_job(root->saver); job; job = job->next)
        TRY(job_watch(job, -1, &cancel, error));
    return saver_reap(root->saver, NULL, error);
}

s3ckpt_status s3ckpt_fence(s3ckpt_root *root, void *stream, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    s3ckpt_status status = S3CKPT_OK;
    for (s3ckpt_job *job = first_job(root->saver); job; job = job->next) {
        /* After a failure the trainer may change the state, so no later snapshot may go on. */
        if (status)
            s3ckpt_job_cancel(job);
        s3ckpt_status fenced = capture_fence(job, stream, status ? NULL : &cancel, error);
        status = status ? status : fenced;
    }
    return status;
}
