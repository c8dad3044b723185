/* Time, and waits that end. */
#ifndef BASE_CLOCK_H
#define BASE_CLOCK_H

#include <pthread.h>
#include <stdint.h>

/* Monotonic seconds. */
double clock_now(void);
/* The processor time that this thread, or the whole process, has taken. */
double clock_thread_seconds(void);
double clock_process_seconds(void);
/* Milliseconds since 1970, by this machine. */
int64_t clock_wall_ms(void);
void clock_sleep(double seconds);
/* pthread_cond_wait for at most `seconds` on the monotonic clock. */
void clock_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds);

#endif
