#include "save/job.h"

#include <stdlib.h>

#include "base/fork.h"
#include "save/schedule.h"

/* An interrupted call waits this long behind earlier saves, and then cancels those too. */
#define EARLIER_GRACE_SECONDS 1.0

void job_fail(s3ckpt_job *job, const s3ckpt_error *error)
{
    LOCKED(&job->lock);
    if (!job->error.status && job->state != JOB_ENDED)
        job->error = *error;
    cancel_request(&job->stop);
    pthread_cond_broadcast(&job->changed);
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

void job_end_task(s3ckpt_job *job)
{
    bool detached = job->detached;
    job->tasks--;
    if (detached)
        job->capture.done = !job->tasks;
    else
        job_schedule(job);
    pthread_mutex_unlock(&job->lock);
    if (detached)
        job_release(job);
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
    bool running = job->state != JOB_ENDED;
    while (job->state != JOB_ENDED && !(done && done(job))) {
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

void job_free_plan(s3ckpt_job *job)
{
    save_plan_free(&job->plan);
    free(job->batches);
}

void job_release(s3ckpt_job *job)
{
    if (atomic_fetch_sub(&job->owners, 1) != 1)
        return;
    if (job->detached)
        job_free_plan(job);
    free(job->receipts.items);
    buffer_free(&job->commit.warnings);
    pthread_cond_destroy(&job->changed);
    pthread_cond_destroy(&job->reporter.woken);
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
    LOCKED(&job->lock);
    bool running = job->state != JOB_ENDED;
    while (!status && job->state != JOB_ENDED) {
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
    return status;
}

s3ckpt_status s3ckpt_job_wait(s3ckpt_job *job, double seconds, s3ckpt_error *error)
{
    if (!usable(job))
        return fail(error, S3CKPT_INVALID, "the job is NULL, or was started before a fork");
    struct cancel cancel = {.interrupted = job->interrupted, .user = job->user, .owner = pthread_self()};
    s3ckpt_status status = job_watch(job, seconds, &cancel, error);
    LOCKED(&job->lock);
    if (!status && job->error.status) {
        atomic_store(&job->reported, true);
        status = error_copy(error, &job->error);
    }
    return status;
}

bool s3ckpt_job_done(s3ckpt_job *job)
{
    if (!usable(job))
        return true;
    LOCKED(&job->lock);
    return job->state == JOB_ENDED;
}

bool s3ckpt_job_captured(s3ckpt_job *job)
{
    if (!usable(job))
        return true;
    LOCKED(&job->lock);
    return job->capture.done;
}

void s3ckpt_job_cancel(s3ckpt_job *job)
{
    if (!job)
        return;
    atomic_store(&job->cancelled_by_caller, true);
    cancel_request(&job->cancel);
}

s3ckpt_progress s3ckpt_job_progress(s3ckpt_job *job)
{
    if (!usable(job))
        return (s3ckpt_progress){.silent_rank = -1};
    LOCKED(&job->lock);
    return reporter_progress(job);
}

const s3ckpt_report *s3ckpt_job_report(s3ckpt_job *job)
{
    return usable(job) && s3ckpt_job_done(job) ? &job->report : NULL;
}

void s3ckpt_job_free(s3ckpt_job *job)
{
    if (usable(job))
        job_release(job);
}
