#include "test/explorer/history.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/size.h"
#include "test/explorer/dice.h"
#include "test/explorer/scheduler.h"

struct history history;
static ARRAY(void *) allocations;

static double sometimes(double how_often, double least, double most)
{
    return dice_chance(how_often) ? dice_scale(least, most) : 0;
}

void history_begin(uint64_t seed, enum detail detail)
{
    while (allocations.count)
        free(allocations.items[--allocations.count]);
    dice_seed(seed);
    history = (struct history){.detail = detail};

    /* These are separate statements because C leaves the order within an initialiser open. */
    struct conditions *drawn = &history.conditions;
    drawn->failure = sometimes(0.6, 0.002, 0.03);
    drawn->denial = sometimes(0.3, 0.002, 0.03);
    drawn->garbling = sometimes(0.2, 0.005, 0.05);
    drawn->stall = sometimes(0.8, 0.005, 0.05);
    drawn->repeat = sometimes(0.25, 0.005, 0.05);
    drawn->freeze = sometimes(0.4, 0.001, 0.01);
    drawn->kill = sometimes(0.4, 0.001, 0.01);
    drawn->interrupt = sometimes(0.4, 0.001, 0.01);
    drawn->weak_spot =
        DICE_PICK(char *const, "/manifest-", "/manifest-", "/deleting-", "/pin", "/data/", "/hold-", "none");
    drawn->pace = dice_scale(0.02, 5);
    drawn->longest_stall = DICE_PICK(double, 5 * drawn->pace, 30 * drawn->pace, 1800);
    drawn->latency = dice_scale(0.002, 0.03);
    drawn->paged = dice_chance(0.3);
    drawn->coarse_times = dice_chance(0.5);
    drawn->wrong_clocks = dice_chance(0.4);
    drawn->silent_clock = dice_chance(0.2);
    drawn->rewinding = DICE_PICK(double, 0, 0.2, 0.7);
    drawn->incremental = DICE_PICK(double, 0, 0, 0.7, 1);
}

bool history_clocks_agree(void)
{
    return !history.conditions.silent_clock || !history.conditions.wrong_clocks;
}

void *history_allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory || !array_push(&allocations, memory))
        abort();
    return memory;
}

void history_tell(enum detail detail, const char *format, ...)
{
    if (detail > history.detail || history.broken || fiber_process()->dead)
        return;
    va_list arguments;
    va_start(arguments, format);
    printf("%11.3f %-10s ", scheduler_now(), fiber_process()->name);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void story_of_call(const char *call, const char *name, s3ckpt_status status, const s3ckpt_error *error)
{
    story("%s %s: %s%s%.160s", call, name, s3ckpt_status_name(status), status ? ": " : "",
          status ? error->message : "");
}

void history_fail(const char *promise, const char *format, ...)
{
    if (history.broken)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(history.how, sizeof history.how, format, arguments);
    va_end(arguments);
    history.broken = promise;
}
