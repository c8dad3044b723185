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
 * The network is taken for the slower until the parts fill the connections or it shows that it keeps up.
 * Rates mean nothing before that, since bytes are made well before they count as sent.
 */
bool governor_due(const struct governor *governor, struct queue queue, double now)
{
    if (governor->measuring)
        return now - governor->last.now >= WINDOW_SECONDS || (governor->compress && !queue.pending);
    return queue.pending >= queue.enough || (queue.ended && queue.ended >= queue.pending);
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

void governor_update(struct governor *governor, struct queue queue, const struct reading *reading, int cpus,
                     int threads)
{
    const struct reading *last = &governor->last;
    governor->compress = queue.pending > 0;
    if (governor->measuring) {
        double kept = exp((last->now - reading->now) / MEMORY_SECONDS);
        double cost = reading->compressing / (double)MAX(reading->compressed_bytes, 1);
        governor->sent_bytes = governor->sent_bytes * kept + (double)(reading->sent_bytes - last->sent_bytes);
        governor->spare_seconds = governor->spare_seconds * kept + spare_since(last, reading, cpus, threads);
        /* Stopping in error fills every connection with raw parts, so one part is let off as chance. */
        double part = (double)reading->sent_bytes / (double)MAX(queue.ended, 1);
        governor->compress &= (governor->sent_bytes - part) * cost < governor->spare_seconds * MARGIN;
    }
    governor->measuring = true;
    governor->last = *reading;
}

bool governor_compresses(const struct governor *governor)
{
    return !governor->measuring || governor->compress;
}
