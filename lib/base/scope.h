/* These macros release memory and locks when a block is left, so a function may return from anywhere. */
#ifndef BASE_SCOPE_H
#define BASE_SCOPE_H

#include <pthread.h>

/* This precedes a local variable, and calls `release` with its address. */
#define SCOPED(release) __attribute__((cleanup(release)))

static inline void scope_unlock(pthread_mutex_t **held)
{
    pthread_mutex_unlock(*held);
}

/* This holds the mutex from here to the end of the block. */
#define LOCKED(mutex)                                                                                        \
    SCOPED(scope_unlock) pthread_mutex_t *scope_lock = (mutex);                                              \
    pthread_mutex_lock(scope_lock)

#endif
