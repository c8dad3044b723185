#include "test/explorer/eras.h"

#include <inttypes.h>

#include "test/explorer/history.h"
#include "test/explorer/scheduler.h"

/* Rewinds that are this far apart are told apart by the store's clock alone. */
#define APART_SECONDS 5.0
#define PROMPT_SECONDS 1.5

static bool some_rewind_was_rough;

void eras_reset(void)
{
    some_rewind_was_rough = false;
}

struct era *eras_rewind(void)
{
    struct era *era = NEW(struct era);
    *era = (struct era){.rewinds = true,
                        .began = scheduler_now(),
                        .settled = FOREVER,
                        .process = fiber_process(),
                        .faults_before = fiber_process()->faults};
    return era;
}

static void settle(struct era *era)
{
    if (era->settled < FOREVER)
        return;
    era->settled = scheduler_now();
    era->smooth = era->process->faults == era->faults_before && era->settled - era->began < PROMPT_SECONDS;
    some_rewind_was_rough |= !era->smooth;
}

/* A wrong clock can give an earlier timeline a number that reads as a time during this rewind. */
static bool seems_begun_during(int64_t timeline, const struct era *rewind)
{
    if (!rewind || history_clocks_agree())
        return false;
    double now = scheduler_now();
    double at = now + (double)(timeline - scheduler_wall_ms()) / 1000 - rewind->process->clock_error;
    return at > rewind->began && at < MIN(rewind->settled, now) + APART_SECONDS;
}

void eras_restored(struct lineage *lineage, struct era *rewind, const struct reading *reading,
                   const struct save *restored)
{
    /* A launch's first restore puts it on the timeline of the latest checkpoint, whichever step it takes. */
    if (!lineage->era && !lineage->least_timeline && !seems_begun_during(reading->least_top.timeline, rewind))
        lineage->least_timeline = reading->least_top.timeline;
    if (!rewind ||
        (restored->landed_at < rewind->began && !seems_begun_during(restored->place.timeline, rewind)))
        lineage->least_timeline = MAX(lineage->least_timeline, restored->place.timeline);
    if (rewind) {
        settle(rewind);
        lineage->era = rewind;
        lineage->least_timeline++;
    } else if (!lineage->era || restored->landed_at > lineage->era->began) {
        if (lineage->era &&
            lineage->era->rewinds) /* Its rewinding save has ended, though it may have failed. */
            settle(lineage->era);
        /* It may have joined the timeline of a rewind that was made at any time up to now. */
        lineage->era = NEW(struct era);
        *lineage->era = (struct era){.began = scheduler_now(), .settled = scheduler_now()};
    }
}

void eras_save_begins(struct lineage *lineage, struct attempt *attempt, bool rewinds)
{
    if (rewinds)
        lineage->era = eras_rewind();
    attempt->lineage = *lineage;
    /* A launch that only saves has no claim, so only the clock can tell that a rewind came after this call.
     */
    if (!lineage->era) {
        attempt->lineage.era = NEW(struct era);
        *attempt->lineage.era = (struct era){.began = scheduler_now(), .settled = FOREVER};
    }
}

static bool must_win(const struct era *later, const struct era *earlier)
{
    if (!later->rewinds)
        return false;
    return (history_clocks_agree() && later->began > earlier->began + APART_SECONDS) ||
           (later->began > earlier->settled && !some_rewind_was_rough);
}

static void check_order(const struct save *later, const struct save *earlier)
{
    if (must_win(later->attempt->lineage.era, earlier->attempt->lineage.era) &&
        later->place.timeline <= earlier->place.timeline &&
        !seems_begun_during(earlier->place.timeline, later->attempt->lineage.era))
        history_fail("the later rewind wins",
                     "save %d of %s follows a later rewind than save %d of %s, but its timeline is no higher",
                     later->attempt->number, later->name, earlier->attempt->number, earlier->name);
}

void eras_check_commit(const struct save *save)
{
    const struct lineage *lineage = &save->attempt->lineage;
    if (!save->place.timeline)
        return;
    if (lineage->era->rewinds)
        settle(lineage->era);
    if (save->place.timeline < lineage->least_timeline)
        history_fail("a launch keeps its timeline",
                     "save %d of %s went to timeline %" PRId64 ", below %" PRId64, save->attempt->number,
                     save->name, save->place.timeline, lineage->least_timeline);
    for (size_t i = 0; i < ledger.saves.count; i++) {
        const struct save *other = ledger.saves.items[i];
        if (!other->place.timeline)
            continue;
        check_order(save, other);
        check_order(other, save);
    }
}

void eras_saved(struct lineage *lineage, const struct attempt *attempt, bool warned)
{
    const struct save *save = attempt->save;
    if (!save || !save->place.timeline)
        return;
    lineage->least_timeline = MAX(lineage->least_timeline, save->place.timeline);
    for (size_t i = 0; i < ledger.saves.count && !warned && !some_rewind_was_rough; i++) {
        const struct save *other = ledger.saves.items[i];
        if (other->stands && other->place.timeline > save->place.timeline &&
            other->landed_at < save->landed_at)
            history_fail("an abandoned launch is told", "save %d of %s is behind %s, and had no warning",
                         attempt->number, attempt->name, other->name);
    }
}
