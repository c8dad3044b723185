/* Working memory for coding one chunk, lent to one thread at a time and kept for the next. */
#ifndef PIPELINE_SCRATCH_H
#define PIPELINE_SCRATCH_H

#include <pthread.h>

#include "codec/codec.h"

struct scratch {
    struct scratch *next;
    struct coder *coder;
    char stored[CHUNK_MAX], raw[CHUNK_MAX];
};

/* Empty when zeroed. */
struct scratches {
    pthread_mutex_t lock;
    struct scratch *idle;
};

/* NULL if memory ran out. */
struct scratch *scratch_take(struct scratches *scratches);
/* Takes NULL. */
void scratch_give(struct scratches *scratches, struct scratch *scratch);
void scratches_free(struct scratches *scratches);

#endif
