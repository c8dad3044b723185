/*
 * A scratch is the working memory for coding one chunk. It is lent to one thread at a time, and kept for the
 * next.
 */
#ifndef ENGINE_SCRATCH_H
#define ENGINE_SCRATCH_H

#include <pthread.h>

#include "codec/codec.h"

struct scratch {
    struct scratch *next;
    struct coder *coder;
    char stored[CHUNK_MAX], raw[CHUNK_MAX];
};

/* It is empty when zeroed. */
struct scratches {
    pthread_mutex_t lock;
    struct scratch *idle;
};

/* Returns NULL if memory runs out. */
struct scratch *scratch_take(struct scratches *scratches);
/* This accepts NULL. */
void scratch_give(struct scratches *scratches, struct scratch *scratch);
void scratches_free(struct scratches *scratches);

#endif
