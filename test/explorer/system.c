/*
 * Stands in for the operating system: threads, clocks, randomness and the machine's limits. The linker sends
 * the library's calls of each function that is defined here with WRAP, or in client.c, to that definition.
 */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "test/explorer/dice.h"
#include "test/explorer/scheduler.h"
#include "test/explorer/wrap.h"

/* ---- Threads ---- */

static struct fiber *fiber_of(pthread_t thread)
{
    return (struct fiber *)thread;
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument)
{
    *thread = (pthread_t)fiber_start(fiber_process(), run, argument);
    return 0;
}

WRAP(int, pthread_join, pthread_t thread, void **result)
{
    void *value = fiber_join(fiber_of(thread));
    if (result)
        *result = value;
    return 0;
}

WRAP(int, pthread_detach, pthread_t thread)
{
    fiber_detach(fiber_of(thread));
    return 0;
}

WRAP(pthread_t, pthread_self, void)
{
    return (pthread_t)fiber_self();
}

/* Fibers never run at once, so the real mutex only records whether it is held. */
WRAP(int, pthread_mutex_lock, pthread_mutex_t *lock)
{
    while (pthread_mutex_trylock(lock) != 0)
        fiber_wait(lock, FOREVER);
    return 0;
}

int __real_pthread_mutex_unlock(pthread_mutex_t *lock);
WRAP(int, pthread_mutex_unlock, pthread_mutex_t *lock)
{
    fiber_wake(lock, true);
    return __real_pthread_mutex_unlock(lock);
}

static int wait_unlocked(pthread_cond_t *condition, pthread_mutex_t *lock, double until)
{
    pthread_mutex_unlock(lock);
    bool woken = fiber_wait(condition, until);
    pthread_mutex_lock(lock);
    return woken ? 0 : ETIMEDOUT;
}

WRAP(int, pthread_cond_wait, pthread_cond_t *condition, pthread_mutex_t *lock)
{
    return wait_unlocked(condition, lock, FOREVER);
}

WRAP(int, pthread_cond_signal, pthread_cond_t *condition)
{
    fiber_wake(condition, false);
    return 0;
}

WRAP(int, pthread_cond_broadcast, pthread_cond_t *condition)
{
    fiber_wake(condition, true);
    return 0;
}

/* ---- Clocks ---- */

/* The library takes a time of 0 for "none". */
#define UPTIME_SECONDS 1000.0

static double wake_time(const struct timespec *until)
{
    return fiber_oversleep((double)until->tv_sec + (double)until->tv_nsec * 1e-9 - UPTIME_SECONDS);
}

WRAP(int, clock_gettime, clockid_t clock, struct timespec *time)
{
    int64_t nanos = (int64_t)((scheduler_now() + UPTIME_SECONDS) * 1e9);
    if (clock == CLOCK_REALTIME)
        nanos = (scheduler_wall_ms() + (int64_t)(fiber_process()->clock_error * 1000)) * 1000000;
    *time = (struct timespec){nanos / 1000000000, nanos % 1000000000};
    return 0;
}

WRAP(int, clock_nanosleep, clockid_t clock, int flags, const struct timespec *until, struct timespec *left)
{
    fiber_wait(NULL, wake_time(until));
    return 0;
}

WRAP(int, pthread_cond_clockwait, pthread_cond_t *condition, pthread_mutex_t *lock, clockid_t clock,
     const struct timespec *until)
{
    return wait_unlocked(condition, lock, wake_time(until));
}

/* ---- Randomness ---- */

WRAP(int, getentropy, void *to, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((unsigned char *)to)[i] = (unsigned char)dice_bits();
    return 0;
}

/* The library's own two count their draws, and that count would carry over from one history to the next. */
WRAP(uint64_t, random_u64, void)
{
    return dice_bits();
}

WRAP(double, random_unit, void)
{
    return dice_below(1000) / 1000.0;
}

/* ---- The machine. It is the same everywhere, and costs no system call. ---- */

WRAP(void *, mmap, void *address, size_t size, int protection, int flags, int file, off_t offset)
{
    void *memory = aligned_alloc(4096, size);
    return memory ? memory : MAP_FAILED;
}

WRAP(int, munmap, void *memory, size_t size)
{
    free(memory);
    return 0;
}

WRAP(int, getrlimit, int resource, struct rlimit *limit)
{
    *limit = (struct rlimit){65536, 65536};
    return 0;
}

#define ANSWER(value, ...)                                                                                   \
    WRAP(__VA_ARGS__)                                                                                        \
    {                                                                                                        \
        return value;                                                                                        \
    }

ANSWER(NULL, FILE *, fopen, const char *path, const char *mode)
ANSWER(NULL, void *, opendir, const char *path)
ANSWER(name == _SC_NPROCESSORS_ONLN ? 2 : 4096, long, sysconf, int name)
ANSWER(-1, int, sched_getaffinity, pid_t process, size_t size, cpu_set_t *set)
ANSWER(1, pid_t, getpid, void)
ANSWER(0, int, getpriority, int which, id_t who)
ANSWER(0, int, setpriority, int which, id_t who, int priority)
ANSWER(0, int, madvise, void *memory, size_t size, int advice)
ANSWER(0, int, pthread_sigmask, int how, const sigset_t *set, sigset_t *before)
ANSWER(0, int, pthread_setname_np, pthread_t thread, const char *name)
