#include "base/clock.h"

#include <time.h>

static double read_seconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double clock_now(void)
{
    return read_seconds(CLOCK_MONOTONIC);
}

double clock_thread_cpu(void)
{
    return read_seconds(CLOCK_THREAD_CPUTIME_ID);
}

int64_t clock_wall_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static struct timespec after(double now, double seconds)
{
    double when = now + (seconds > 0 ? (seconds < 1e9 ? seconds : 1e9) : 0);
    time_t whole = (time_t)when;
    return (struct timespec){.tv_sec = whole, .tv_nsec = (long)((when - (double)whole) * 999999999.0)};
}

void clock_sleep(double seconds)
{
    struct timespec until = after(clock_now(), seconds);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

void clock_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds)
{
#if __GLIBC__ > 2 || __GLIBC_MINOR__ >= 30
    struct timespec until = after(clock_now(), seconds);
    pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &until);
#else
    /* An older glibc waits by the wall clock, so setting that back lengthens one wait. */
    struct timespec until = after((double)clock_wall_ms() / 1e3, seconds);
    pthread_cond_timedwait(condition, lock, &until);
#endif
}
