/*
 * Runs every thread of a history as a fiber on one real thread, under a virtual clock.
 *
 * A fiber runs until it waits. The dice then choose among those that are ready, and when none is, the clock
 * jumps to the next timer. Times are in seconds since the history began.
 */
#ifndef EXPLORER_SCHEDULER_H
#define EXPLORER_SCHEDULER_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "test/explorer/process.h"

#define FOREVER ((double)INFINITY)

struct fiber;

/* Runs `first` and all the fibers that it leads to. False if some never end, which spoils the scheduler. */
bool scheduler_run(struct process *process, void *(*first)(void *));

double scheduler_now(void);
/* The true time, which is also the store's, in milliseconds since 1970. */
int64_t scheduler_wall_ms(void);

/* Every fiber is either joined or detached. */
struct fiber *fiber_start(struct process *process, void *(*run)(void *), void *argument);
void fiber_detach(struct fiber *fiber);
void *fiber_join(struct fiber *fiber);
struct fiber *fiber_self(void);
struct process *fiber_process(void);

void fiber_sleep(double seconds);
/* Waits until `channel`, which is any address, is woken. False if the time `until` came first. */
bool fiber_wait(const void *channel, double until);
void fiber_wake(const void *channel, bool all);

/*
 * The library polls many times a second, which would make an idle hour costly. So a fiber that has long made
 * no progress oversleeps, as any thread may. This returns the time at which it wakes instead of `until`.
 */
double fiber_oversleep(double until);
void fiber_made_progress(void);

#endif
