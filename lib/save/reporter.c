#include "save/reporter.h"

#include "save/job.h"
#include "store/deletion.h"

#define FIRST_SECONDS 5.0
#define LONGEST_PAUSE_SECONDS 30.0
/* All ranks together post at most so many notes a second. */
#define NOTES_PER_SECOND 50.0
/* The ranks post at about the same time, so the coordinator reads their notes this much later. */
#define SETTLE_SECONDS 1.0
#define DELETE_SECONDS 2.0

void reporter_init(s3ckpt_job *job)
{
    job->reporter.own = (struct rank_progress){.rank = job->peers.ranks->rank,
                                               .world_size = job->commit.world_size,
                                               .expected = job->among_peers,
                                               .bytes = job->plan.bytes};
}

/* A batch counts once its block is free again, so chunks that need no upload count too. */
void reporter_update(s3ckpt_job *job)
{
    if (job->error.status || job->state == JOB_FAILING)
        return;
    if (job->state > JOB_UPLOADING)
        job->reporter.own.fraction = 1;
    else if (job->batch_count)
        job->reporter.own.fraction = (double)job->stream.blocks_released / (double)job->batch_count;
}

s3ckpt_progress reporter_progress(const s3ckpt_job *job)
{
    const struct progress_reporter *reporter = &job->reporter;
    s3ckpt_progress progress = reporter->others;
    if (progress.ranks_counted)
        progress.age_seconds += clock_now() - reporter->others_read;
    progress_add(&progress, &reporter->own);
    if (job->state == JOB_ENDED && !job->error.status) {
        progress.bytes_done = progress.bytes_total;
        progress.slowest_rank = job->upload_only ? reporter->own.rank : job->report.ranks.slowest_rank;
        progress.slowest_fraction = 1;
        progress.silent_rank = -1;
        progress.age_seconds = 0;
    }
    return progress;
}

/* Returns false if the save is over first. */
static bool pause_for(s3ckpt_job *job, double seconds)
{
    struct progress_reporter *reporter = &job->reporter;
    double end = clock_now() + seconds;
    LOCKED(&job->lock);
    while (!atomic_load(&reporter->over.requested) && clock_now() < end)
        clock_wait(&reporter->woken, &job->lock, end - clock_now());
    return !atomic_load(&reporter->over.requested);
}

static struct rank_progress own_progress(s3ckpt_job *job)
{
    LOCKED(&job->lock);
    return job->reporter.own;
}

static void read_others(s3ckpt_job *job)
{
    struct progress_reporter *reporter = &job->reporter;
    s3ckpt_progress others;
    if (progress_read(job->commit.series->store, job->commit.save, reporter->own.rank, &others,
                      BRIEF_CALL(TIDY_UP_SECONDS, &reporter->over, NULL)) != S3CKPT_OK)
        return;
    LOCKED(&job->lock);
    reporter->others = others;
    reporter->others_read = clock_now();
}

static void log_line(s3ckpt_job *job)
{
    s3ckpt_progress progress = s3ckpt_job_progress(job);
    SCOPED(buffer_free) struct buffer ranks = {0};
    if (progress.ranks_counted > 1)
        buffer_print(&ranks, "; rank %d is the slowest, at %d%%", progress.slowest_rank,
                     (int)(100 * progress.slowest_fraction));
    if (progress.silent_rank >= 0)
        buffer_print(&ranks, "; no word from rank %d", progress.silent_rank);
    log_print(&job->engine->log, S3CKPT_LOG_INFO, "saving %s: %.1f of %.1f MB sent after %.0f s%s",
              job->commit.name, (double)progress.bytes_done / 1e6, (double)progress.bytes_total / 1e6,
              clock_now() - job->started, buffer_text(&ranks));
}

static double next_pause(const s3ckpt_job *job)
{
    double pause = MIN((clock_now() - job->started) / 4, LONGEST_PAUSE_SECONDS);
    return MAX(pause, job->commit.world_size / NOTES_PER_SECOND);
}

/* A note that cannot be posted or deleted does no harm, and the sweep takes what is left. */
static void run(struct task *task)
{
    s3ckpt_job *job = CONTAINER_OF(task, s3ckpt_job, reporter.task);
    struct progress_reporter *reporter = &job->reporter;
    struct store *store = job->commit.series->store;
    struct saver *saver = job->saver;
    bool gathers = job->among_peers && job->commit.publishes && job->commit.world_size > 1, posted = false;
    while (pause_for(job, posted ? next_pause(job) : MAX(FIRST_SECONDS, next_pause(job)))) {
        struct rank_progress own = own_progress(job);
        progress_post(store, job->commit.save, &own, BRIEF_CALL(TIDY_UP_SECONDS, &reporter->over, NULL));
        posted = true;
        if (gathers && pause_for(job, SETTLE_SECONDS))
            read_others(job);
        if (pause_for(job, 0))
            log_line(job);
    }
    if (posted)
        store_remove_key(store, progress_key(job->commit.save, &reporter->own).text,
                         BRIEF_CALL(DELETE_SECONDS, NULL, NULL));
    job_release(job);
    atomic_fetch_sub(&saver->reporters, 1);
}

void reporter_start(s3ckpt_job *job)
{
    /* The process may be about to end, and a save without an id has failed already. */
    if (job->urgent || !job->commit.save[0])
        return;
    atomic_fetch_add(&job->owners, 1);
    atomic_fetch_add(&job->saver->reporters, 1);
    job->reporter.task.run = run;
    workers_submit(job->saver->reporter, &job->reporter.task);
}

void reporter_stop(s3ckpt_job *job)
{
    cancel_request(&job->reporter.over);
    pthread_cond_signal(&job->reporter.woken);
}
