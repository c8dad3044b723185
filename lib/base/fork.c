#include "base/fork.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/clock.h"

/* After this long a fork goes ahead anyway, for example when a CA bundle lies on a dead mount. */
#define LONGEST_WAIT_SECONDS 30.0
#define POLL_SECONDS 0.0005

static atomic_int blocking_threads, waiting_forks;
static atomic_uint generation;
static _Thread_local int depth;

uint64_t process_identity(void)
{
    return (uint64_t)atomic_load(&generation) << 32 | (uint32_t)getpid();
}

void fork_block(void)
{
    if (depth++)
        return;
    for (blocking_threads++; waiting_forks; blocking_threads++) {
        blocking_threads--;
        while (waiting_forks)
            clock_sleep(POLL_SECONDS);
    }
}

void fork_unblock(void)
{
    if (!--depth)
        blocking_threads--;
}

/* The forking thread counts as nested, so that the program's own fork handlers may call the library. */
static void before_fork(void)
{
    int own = depth++ > 0;
    waiting_forks++;
    double deadline = clock_now() + LONGEST_WAIT_SECONDS;
    while (blocking_threads > own && clock_now() < deadline)
        clock_sleep(POLL_SECONDS);
}

static void in_parent(void)
{
    depth--;
    waiting_forks--;
}

static void in_child(void)
{
    generation++;
    blocking_threads = --depth > 0;
    waiting_forks = 0;
}

__attribute__((constructor)) static void install_handlers(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}
