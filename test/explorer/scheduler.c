/* The checked longjmp refuses to jump between stacks. */
#undef _FORTIFY_SOURCE

#include "test/explorer/scheduler.h"

#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "base/size.h"
#include "test/explorer/dice.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(fake_stack, bottom, size) ((void)(fake_stack))
#define __sanitizer_finish_switch_fiber(fake_stack, bottom, size) ((void)(fake_stack))
#endif

enum { MOST_FIBERS = 1024, STACK_SIZE = 512 * 1024, MOST_SWITCHES = 5000000 };
#define EPOCH_MS INT64_C(1800000000000)
#define TICK_SECONDS 1e-6

struct fiber {
    /* These outlive a history, since a finished fiber's stack is used again. */
    jmp_buf context;
    const void *stack;
    size_t stack_size;
    struct fiber *next_spare;

    struct process *process;
    void *(*run)(void *);
    void *value; /* the argument, and then the result */
    const void *channel;
    double wakes_at, progress_at;
    bool woken, ended, detached;
};

static struct fiber home; /* the real thread, which chooses the next fiber */
static struct fiber *current = &home, *spares, *live[MOST_FIBERS];
static int live_count;
static double now;

/* swapcontext makes a system call each time, so it only starts a fiber, and _longjmp does the rest. */
static void switch_to(struct fiber *next, ucontext_t *fresh)
{
    void *fake_stack = NULL;
    struct fiber *self = current;
    current = next;
    if (!_setjmp(self->context)) {
        __sanitizer_start_switch_fiber(&fake_stack, next->stack, next->stack_size);
        if (fresh)
            setcontext(fresh);
        _longjmp(next->context, 1);
    }
    __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
}

static void retire(struct fiber *fiber)
{
    fiber->next_spare = spares;
    spares = fiber;
}

static void serve(void)
{
    struct fiber *self = current;
    __sanitizer_finish_switch_fiber(NULL, &home.stack, &home.stack_size);
    for (;;) {
        self->value = self->run(self->value);
        self->ended = true;
        fiber_wake(self, true);
        switch_to(&home, NULL);
    }
}

static void resume(struct fiber *fiber)
{
    static ucontext_t fresh;
    if (fiber->stack) {
        switch_to(fiber, NULL);
        return;
    }
    void *stack = malloc(STACK_SIZE);
    if (!stack || getcontext(&fresh) != 0)
        abort();
    fiber->stack = fresh.uc_stack.ss_sp = stack;
    fiber->stack_size = fresh.uc_stack.ss_size = STACK_SIZE;
    makecontext(&fresh, serve, 0);
    switch_to(fiber, &fresh);
}

/* Moves the clock to the first time at which a fiber can run, and draws one of those. -1 if none ever can. */
static int choose(void)
{
    int ready[MOST_FIBERS], count = 0;
    double first = FOREVER;
    for (int i = 0; i < live_count; i++) {
        double at = MAX(MAX(live[i]->wakes_at, live[i]->process->frozen_until), now);
        if (at < first) {
            first = at;
            count = 0;
        }
        if (at == first)
            ready[count++] = i;
    }
    if (first == FOREVER)
        return -1;
    now = first;
    return ready[dice_below(count)];
}

bool scheduler_run(struct process *process, void *(*first)(void *))
{
    now = 0;
    fiber_detach(fiber_start(process, first, NULL));
    for (int switches = 0, i; switches < MOST_SWITCHES && (i = choose()) >= 0; switches++) {
        struct fiber *fiber = live[i];
        resume(fiber);
        if (fiber->ended)
            live[i] = live[--live_count];
        if (fiber->ended && fiber->detached)
            retire(fiber);
    }
    return !live_count;
}

double scheduler_now(void)
{
    return now;
}

int64_t scheduler_wall_ms(void)
{
    return EPOCH_MS + (int64_t)(now * 1000);
}

struct fiber *fiber_start(struct process *process, void *(*run)(void *), void *argument)
{
    struct fiber *fiber = spares ? spares : calloc(1, sizeof *fiber);
    if (!fiber || live_count == MOST_FIBERS)
        abort();
    spares = fiber->next_spare;
    fiber->process = process;
    fiber->run = run;
    fiber->value = argument;
    fiber->wakes_at = fiber->progress_at = now;
    fiber->ended = fiber->detached = false;
    live[live_count++] = fiber;
    return fiber;
}

void fiber_detach(struct fiber *fiber)
{
    fiber->detached = true;
    if (fiber->ended)
        retire(fiber);
}

void *fiber_join(struct fiber *fiber)
{
    while (!fiber->ended)
        fiber_wait(fiber, FOREVER);
    retire(fiber);
    return fiber->value;
}

struct fiber *fiber_self(void)
{
    return current;
}

struct process *fiber_process(void)
{
    return current->process;
}

bool fiber_wait(const void *channel, double until)
{
    struct fiber *self = current;
    self->channel = channel;
    self->wakes_at = MAX(until, now + TICK_SECONDS);
    self->woken = false;
    switch_to(&home, NULL);
    self->channel = NULL;
    return self->woken;
}

void fiber_sleep(double seconds)
{
    fiber_wait(NULL, now + seconds);
    fiber_made_progress();
}

void fiber_wake(const void *channel, bool all)
{
    for (int i = 0; i < live_count; i++) {
        struct fiber *fiber = live[i];
        if (fiber->channel != channel)
            continue;
        fiber->channel = NULL;
        fiber->woken = true;
        fiber->wakes_at = fiber->progress_at = now;
        if (!all)
            return;
    }
}

double fiber_oversleep(double until)
{
    return MAX(until, now + (now - current->progress_at) / 2);
}

void fiber_made_progress(void)
{
    current->progress_at = now;
}
