#include "save/job.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/fork.h"

/* How long an interrupted call waits behind earlier saves before it cancels those too. */
#define EARLIER_GRACE_SECONDS 1.0

void job_fail(s3ckpt_job *job, const s3ckpt_error *error)
{
    pthread_mutex_lock(&job->lock);
    if (!job->error.status && !job->ended)
        job->error = *error;
    cancel_request(&job->stop);
    pthread_cond_broadcast(&job->changed);
    pthread_mutex_unlock(&job->lock);
}

bool job_going(s3ckpt_job *job)
{
    s3ckpt_error error;
    if (cancel_check(&job->stop, &error) == S3CKPT_OK)
        return true;
    job_fail(job, &error);
    return false;
}

void job_submit(s3ckpt_job *job, struct workers *workers, struct task *task, void (*run)(struct task *))
{
    job->tasks++;
    task->run = run;
    workers_submit(workers, task);
}

void job_task_ended(s3ckpt_job *job)
{
    if (--job->tasks == 0)
        pthread_cond_broadcast(&job->changed);
}

void job_cancel_earlier(const s3ckpt_job *job)
{
    for (s3ckpt_job *earlier = job->saver->jobs; earlier != job; earlier = earlier->next)
        s3ckpt_job_cancel(earlier);
}

s3ckpt_status job_await(s3ckpt_job *job, bool (*done)(const s3ckpt_job *), struct cancel *cancel,
                        s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    double began = clock_now(), interrupted = 0;
    bool running = !job->ended;
    while (!done(job) && !job->ended) {
        s3ckpt_status waited = cancel_wait(status ? NULL : cancel, &job->changed, &job->lock, error);
        if (waited) {
            status = waited;
            interrupted = clock_now();
            s3ckpt_job_cancel(job);
        }
        if (status && clock_now() - interrupted > EARLIER_GRACE_SECONDS)
            job_cancel_earlier(job);
    }
    if (running)
        job->report.blocked_seconds += clock_now() - began;
    return status;
}

bool job_has_ended(const s3ckpt_job *job)
{
    return job->ended;
}

bool job_is_captured(const s3ckpt_job *job)
{
    return job->captured;
}

void job_release(s3ckpt_job *job)
{
    if (atomic_fetch_sub(&job->owners, 1) != 1)
        return;
    if (job->detached) {
        save_plan_free(&job->plan);
        free(job->batches);
    }
    free(job->commit.metadata);
    free(job->receipts.items);
    buffer_free(&job->commit.warnings);
    pthread_cond_destroy(&job->changed);
    pthread_mutex_destroy(&job->lock);
    free(job);
}

/* In a forked child the job's threads are gone, and one of them may have held its lock. */
static bool usable(const s3ckpt_job *job)
{
    return job && job->process == process_identity();
}

s3ckpt_status job_watch(s3ckpt_job *job, double seconds, struct cancel *cancel, s3ckpt_error *error)
{
    double began = clock_now();
    s3ckpt_status status = S3CKPT_OK;
    pthread_mutex_lock(&job->lock);
    bool running = !job->ended;
    while (!status && !job->ended) {
        double left = seconds < 0 ? CANCEL_POLL_SECONDS : began + seconds - clock_now();
        if (!(left > 0))
            status = fail(error, S3CKPT_IN_PROGRESS, "the save of %s has not ended yet", job->commit.name);
        else if (left < CANCEL_POLL_SECONDS)
            clock_wait(&job->changed, &job->lock, left);
        else
            status = cancel_wait(cancel, &job->changed, &job->lock, error);
    }
    if (running)
        job->report.blocked_seconds += clock_now() - began;
    pthread_mutex_unlock(&job->lock);
    return status;
}

s3ckpt_status s3ckpt_job_wait(s3ckpt_job *job, double seconds, s3ckpt_error *error)
{
    if (!usable(job))
        return fail(error, S3CKPT_INVALID, "the job is NULL, or was started before a fork");
    struct cancel cancel = {.interrupted = job->interrupted, .user = job->user, .owner = pthread_self()};
    s3ckpt_status status = job_watch(job, seconds, &cancel, error);
    pthread_mutex_lock(&job->lock);
    if (!status && job->error.status) {
        atomic_store(&job->reported, true);
        status = error_copy(error, &job->error);
    }
    pthread_mutex_unlock(&job->lock);
    return status;
}

static bool holds(s3ckpt_job *job, bool (*test)(const s3ckpt_job *))
{
    pthread_mutex_lock(&job->lock);
    bool result = test(job);
    pthread_mutex_unlock(&job->lock);
    return result;
}

bool s3ckpt_job_done(s3ckpt_job *job)
{
    return !usable(job) || holds(job, job_has_ended);
}

bool s3ckpt_job_captured(s3ckpt_job *job)
{
    return !usable(job) || holds(job, job_is_captured);
}

void s3ckpt_job_cancel(s3ckpt_job *job)
{
    if (!job)
        return;
    atomic_store(&job->abandoned, true);
    cancel_request(&job->cancel);
}

const s3ckpt_report *s3ckpt_job_report(s3ckpt_job *job)
{
    return usable(job) && holds(job, job_has_ended) ? &job->report : NULL;
}

void s3ckpt_job_free(s3ckpt_job *job)
{
    if (usable(job))
        job_release(job);
}
