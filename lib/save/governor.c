#include "save/governor.h"

#include <math.h>

#include "base/size.h"

/* The kernel counts idle time in hundredths of a second, so a shorter window would show nothing. */
#define WINDOW_SECONDS 0.05
/* Parts tend to end together, so the rates are those of about this long. */
#define MEMORY_SECONDS 2.0
/* Once compression is the bottleneck, it needs exactly the time that it has. That must read as too much. */
#define MARGIN 0.8
/*
 * Seconds of a processor for a byte, weighed in as so many bytes. The measured cost fades to it, or else one
 * slow moment would stop compression, and with that all measuring, for good.
 */
#define USUAL_COST 1e-9
#define USUAL_BYTES 32e6
/* To start again it takes this much of a processor, beyond the error of the idle count. */
#define LEAST_SPARE 0.25
#define IDLE_ERROR_SECONDS 0.02

enum { FIRST_PARTS = 8, GUESS_ONE_IN = 14 };

/*
 * The first parts are made before anything is known. Raw ones waste a slow link, and compressed ones waste
 * busy processors. So small a share of raw ones costs under 4% even of bf16 weights, and a save starts with
 * those if they occupy half its connections.
 */
struct governor governor_begin(uint64_t parts, uint64_t connections)
{
    uint64_t share = parts / GUESS_ONE_IN;
    bool raw = 2 * share >= connections;
    return (struct governor){.raw = raw, .raw_parts = raw ? share : 0};
}

bool governor_holds_back(const struct governor *governor, struct upload_queue queue)
{
    return governor->raw_parts && governor->raw && !queue.ended && queue.pending >= governor->raw_parts;
}

/* Measuring begins with the first few parts. Once every connection has one, the verdict waits for a rate. */
bool governor_due(const struct governor *governor, struct upload_queue queue, double now)
{
    if (governor->measuring && !queue.ended && queue.pending >= queue.enough)
        return false;
    if (governor->measuring)
        return now - governor->last.now >= WINDOW_SECONDS || (!governor->raw && !queue.pending);
    return queue.pending >= (governor->raw ? 1 : MIN(queue.enough, FIRST_PARTS)) ||
           (queue.ended && queue.ended >= queue.pending);
}

/* The time that compression had, or could have had, without taking any from other work. */
static double spare_since(const struct reading *last, const struct reading *reading, int cpus, int threads)
{
    double elapsed = reading->now - last->now;
    double unused = cpus * elapsed - (reading->process_busy - last->process_busy);
    if (reading->machine_idle >= 0 && last->machine_idle >= 0)
        unused = MIN(unused, reading->machine_idle - last->machine_idle);
    return MIN(MAX(unused + reading->compressing - last->compressing, 0), threads * elapsed);
}

static bool keeps_up(struct governor *governor, struct upload_queue queue, const struct reading *reading,
                     double spare)
{
    const struct reading *last = &governor->last;
    double kept = exp((last->now - reading->now) / MEMORY_SECONDS);
    governor->compressing = governor->compressing * kept + reading->compressing - last->compressing;
    governor->compressed_bytes =
        governor->compressed_bytes * kept + (double)(reading->compressed_bytes - last->compressed_bytes);
    double cost =
        (governor->compressing + USUAL_COST * USUAL_BYTES) / (governor->compressed_bytes + USUAL_BYTES);
    governor->sent_bytes = governor->sent_bytes * kept + (double)(reading->sent_bytes - last->sent_bytes);
    governor->spare_seconds = governor->spare_seconds * kept + spare;
    /* Stopping in error fills every connection with raw parts, so one part is let off as chance. */
    double part = (double)reading->sent_bytes / (double)queue.ended;
    return (governor->sent_bytes - part) * cost < governor->spare_seconds * MARGIN;
}

static bool pays(struct governor *governor, struct upload_queue queue, const struct reading *reading,
                 int cpus, int threads)
{
    double elapsed = reading->now - governor->last.now;
    double spare = spare_since(&governor->last, reading, cpus, threads);
    /* Until a part has ended the rate is rough, since sockets buffer. It counts only if processors are short.
     */
    if (!queue.ended)
        return spare > MIN(cpus, threads) * elapsed / 2 ||
               (double)(reading->moved_bytes - governor->last.moved_bytes) * USUAL_COST < spare / 2;
    return keeps_up(governor, queue, reading, spare) &&
           (!governor->raw || spare > LEAST_SPARE * elapsed + IDLE_ERROR_SECONDS);
}

void governor_update(struct governor *governor, struct upload_queue queue, const struct reading *reading,
                     int cpus, int threads)
{
    if (governor->measuring)
        governor->raw = !pays(governor, queue, reading, cpus, threads);
    governor->raw |= !queue.pending;
    governor->measuring = true;
    governor->last = *reading;
}
