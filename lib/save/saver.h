/* The saver holds a root's saving threads and its saves in flight. Only the trainer's thread changes it. */
#ifndef SAVE_SAVER_H
#define SAVE_SAVER_H

#include "engine/workers.h"

struct saver {
    /* Each of these is one thread, and so takes the saves in order. */
    struct workers *capture, *gpu_wait, *commit;
    struct workers *copiers;
    s3ckpt_job *jobs; /* A job stays listed until it has ended and any failure has been reported. */
};

/* Returns NULL if memory or threads run out. */
struct saver *saver_new(int copy_threads);
/*
 * Forgets the saves that have ended, up to `before` unless that is NULL, and returns the first failure that
 * no call has reported. This and saver_free accept NULL for a root that has never saved.
 */
s3ckpt_status saver_reap(struct saver *saver, const s3ckpt_job *before, s3ckpt_error *error);
/* Call this once every save has been reaped. */
void saver_free(struct saver *saver);

#endif
