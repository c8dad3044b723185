#include "save/saver.h"

#include <stdlib.h>

#include "save/capture.h"

s3ckpt_status saver_start(s3ckpt_root *root, s3ckpt_error *error)
{
    if (root->saver)
        return S3CKPT_OK;
    struct saver *saver = root->saver = calloc(1, sizeof *saver);
    if (!saver)
        return fail_memory(error);
    saver->capture = workers_new("s3ckpt-capture", 1, false);
    saver->landing = workers_new("s3ckpt-landing", 1, false);
    saver->finish = workers_new("s3ckpt-commit", 1, false);
    saver->copiers = workers_new("s3ckpt-copy", root->options.threads, false);
    if (saver->capture && saver->landing && saver->finish && saver->copiers)
        return S3CKPT_OK;
    saver_free(root);
    return fail(error, S3CKPT_NO_MEMORY, "cannot start threads");
}

void saver_free(s3ckpt_root *root)
{
    struct saver *saver = root->saver;
    if (!saver)
        return;
    workers_free(saver->finish);
    workers_free(saver->capture);
    workers_free(saver->landing);
    workers_free(saver->copiers);
    free(saver);
    root->saver = NULL;
}

static s3ckpt_job *first_job(const s3ckpt_root *root)
{
    return root->saver ? root->saver->jobs : NULL;
}

s3ckpt_status saver_drain(s3ckpt_root *root, struct cancel *cancel, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    for (s3ckpt_job *job = first_job(root); job; job = job->next) {
        if (status)
            s3ckpt_job_cancel(job);
        pthread_mutex_lock(&job->lock);
        s3ckpt_status waited = job_await(job, job_has_ended, status ? NULL : cancel, error);
        pthread_mutex_unlock(&job->lock);
        status = status ? status : waited;
    }
    return status;
}

static bool news(s3ckpt_job *job)
{
    s3ckpt_status status = job->error.status;
    bool asked_for =
        atomic_load(&job->abandoned) && (status == S3CKPT_CANCELLED || status == S3CKPT_IN_DOUBT);
    return status && !asked_for && !atomic_load(&job->reported);
}

s3ckpt_status saver_reap(s3ckpt_root *root, const s3ckpt_job *before, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    for (s3ckpt_job *job; (job = first_job(root)) && job != before && s3ckpt_job_done(job);
         job_release(job)) {
        root->saver->jobs = job->next;
        if (news(job) && status)
            error_append(error, "\nThe save of %s failed too.", job->commit.name);
        else if (news(job))
            status = error_copy(error, &job->error);
    }
    return status;
}

s3ckpt_status s3ckpt_flush(s3ckpt_root *root, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    for (s3ckpt_job *job = first_job(root); job; job = job->next)
        TRY(job_watch(job, -1, &cancel, error));
    return saver_reap(root, NULL, error);
}

s3ckpt_status s3ckpt_fence(s3ckpt_root *root, void *stream, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    s3ckpt_status status = S3CKPT_OK;
    for (s3ckpt_job *job = first_job(root); job; job = job->next) {
        if (status) /* no later snapshot may go on unfenced */
            s3ckpt_job_cancel(job);
        s3ckpt_status fenced = capture_fence(job, stream, status ? NULL : &cancel, error);
        status = status ? status : fenced;
    }
    return status;
}
