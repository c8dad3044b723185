/*
 * A job's progress reporter tells how far a slow save is: in the log, and in a note in the store
 * (series/progress.h). On the coordinator it also reads the other ranks' notes. It has a thread of its own,
 * so the save never waits for it, and a quick save makes no request for it.
 */
#ifndef SAVE_REPORTER_H
#define SAVE_REPORTER_H

#include "engine/workers.h"
#include "series/progress.h"

/* The job's lock guards what changes after the start. */
struct progress_reporter {
    struct task task;
    struct cancel over;
    pthread_cond_t woken;
    struct rank_progress own;
    s3ckpt_progress others; /* These were read at the time `others_read`. */
    double others_read;
};

/* Call this once the job is planned. */
void reporter_init(s3ckpt_job *job);
/* The commit thread calls these, and holds the job's lock for the second. */
void reporter_start(s3ckpt_job *job);
void reporter_stop(s3ckpt_job *job);
/* Any thread that holds the job's lock may call these. */
void reporter_update(s3ckpt_job *job);
s3ckpt_progress reporter_progress(const s3ckpt_job *job);

#endif
