/*
 * These functions give a rewind the number of its timeline. Readers take the highest timeline for the latest,
 * so the numbers must follow the order in which rewinds were asked for, however late each one commits.
 *
 * The number is the time of the request, in milliseconds by the store's clock, raised if need be above every
 * earlier timeline. A rewind leaves a claim, .s3ckpt/timelines/NUMBER, so that the next one sees its number
 * before it has committed anything. So the claims give the order where a clock is wrong, and the clock gives
 * it where a claim is delayed or cannot be written.
 */
#ifndef SERIES_TIMELINE_H
#define SERIES_TIMELINE_H

#include "series/scan.h"

/*
 * Numbers and claims the timeline of a rewind that was asked for at `asked_ms`, by clock_wall_ms. The result
 * is above this launch's present timeline. It succeeds even if the claim cannot be written, so that a process
 * which may only read can fall back too.
 */
s3ckpt_status timeline_claim(struct series *series, int64_t asked_ms, int64_t *timeline,
                             const struct call *call);

/* Finds the highest number that has been claimed, or 0, in one request. */
s3ckpt_status timeline_last_claimed(struct series *series, int64_t *timeline, const struct call *call);

/*
 * Finds the timeline that was the latest at `asked_ms`, by clock_wall_ms, so that a call that stalled does
 * not join a successor's. Sets *top as series_top does.
 */
s3ckpt_status timeline_current(struct series *series, int64_t asked_ms, int64_t *timeline, struct head *top,
                               const struct call *call);

/* Moves this launch to the timeline, unless it is on a later one. */
void timeline_join(struct series *series, int64_t timeline);

#endif
