/* The saver holds a root's saving threads and saves in flight. Only the trainer's thread changes `jobs`. */
#ifndef SAVE_SAVER_H
#define SAVE_SAVER_H

#include "save/reuse.h"
#include "save/shadows.h"

struct saver {
    /* Each of these is one thread, and so takes the saves in order. */
    struct workers *capture, *gpu_wait, *commit, *sweep, *reporter;
    struct workers *copiers;
    s3ckpt_job *jobs; /* A job stays listed until it has ended and any failure has been reported. */
    double due; /* The last save had to end by this time, from clock_now. It is 0 if there was no hurry. */
    _Atomic double starved_seconds; /* The capture thread has waited this long for uploads to free blocks. */
    bool warned_of_waiting;

    /* These belong to the incremental save that has the commit thread. */
    struct last_commit last;
    struct shadows shadows;

    /* The commit thread starts a sweep, which then runs on its own. */
    struct task sweep_task;
    struct series *swept;
    struct cancel stop_sweeping;
    atomic_bool sweeping;

    atomic_int reporters; /* So many have yet to end, which they do within seconds of their saves. */
};

/* Returns NULL if memory or threads run out. */
struct saver *saver_new(int copy_threads);
/*
 * Forgets the saves that have ended, up to `before` unless that is NULL, and returns the first failure that
 * no call has reported. This and saver_free accept NULL for a root that has never saved.
 */
s3ckpt_status saver_reap(struct saver *saver, const s3ckpt_job *before, s3ckpt_error *error);
/* Sweeps the series in the background, unless a sweep is still running. Only the commit thread calls this. */
void saver_start_sweep(struct saver *saver, struct series *series);
/*
 * Gives a running sweep a few seconds, but no time past `due`, and then stops it. It waits for the progress
 * reporters too. Call it once every save has ended. It accepts NULL.
 */
void saver_end_sweep(struct saver *saver, struct cancel *cancel);
/* Call this once every save has been reaped. */
void saver_free(struct saver *saver);

#endif
