/* These functions read clocks, and wait for a limited time. */
#ifndef BASE_CLOCK_H
#define BASE_CLOCK_H

#include <pthread.h>
#include <stdint.h>

/* Returns seconds on the monotonic clock. */
double clock_now(void);
/* Returns the seconds of processor time that this thread has used. */
double clock_thread_cpu(void);
/* Returns milliseconds since 1970, by this machine's clock. */
int64_t clock_wall_ms(void);
void clock_sleep(double seconds);
/* This is pthread_cond_wait, limited to `seconds` on the monotonic clock. */
void clock_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds);

#endif
