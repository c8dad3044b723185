#include "s3/meter.h"

#include <math.h>
#include <string.h>

#include "base/size.h"

/* A straggler is this many times slower than three quarters of its peers. */
static const double STRAGGLER_FACTOR = 4;
static const double RESENDS_AT_ONCE = 8, RESENDS_PER_SUCCESS = 0.05;
enum { FEWEST_PEERS = 8, FEWEST_IN_ROUND = 4 };

/* Twice the connections that the measured rate needs are used, so that a higher rate can show itself. */
static const double HEADROOM = 2;
/* None are added once a connection has less than this share of its best rate. */
static const double CROWDED = 0.75;
/* A connection's own rate shows only while the link has room, so one round uses only this fraction. */
static const double REMEASURING_FRACTION = 0.35, REMEASURE_SECONDS = 10;
/* The time that a shorter transfer takes says little about the link's rate. */
static const uint64_t LEAST_MEASURED_BYTES = MIB;

void meter_begin(struct metered *attempt, double now)
{
    pthread_mutex_lock(&attempt->meter->lock);
    attempt->running = ++attempt->meter->running;
    pthread_mutex_unlock(&attempt->meter->lock);
    attempt->began = now;
}

/* Waiting adds to the lag and each byte takes some off, so one test finds both a silence and a trickle. */
bool meter_observe(struct metered *attempt, double waited, uint64_t bytes)
{
    struct meter *meter = attempt->meter;
    double most_lag = meter->most_lag, seconds_per_byte = meter->most_seconds_per_byte;
    attempt->silence += waited;
    attempt->longest_silence = MAX(attempt->longest_silence, attempt->silence);
    if (bytes)
        attempt->silence = 0;
    bool has_peers = seconds_per_byte > 0;
    attempt->lag =
        has_peers ? MAX(attempt->lag + waited - (double)bytes * seconds_per_byte, 0) : attempt->silence;
    if (attempt->lag <= MAX(has_peers ? most_lag : attempt->first_patience, attempt->least_patience))
        return false;
    pthread_mutex_lock(&meter->lock);
    bool allowed = meter->resends + 1 <= RESENDS_AT_ONCE;
    meter->resends += allowed;
    pthread_mutex_unlock(&meter->lock);
    return allowed;
}

static int compare_doubles(const void *left, const void *right)
{
    return COMPARE(*(const double *)left, *(const double *)right);
}

static double upper_quartile(const double *values, size_t count)
{
    double sorted[METER_PEERS];
    memcpy(sorted, values, count * sizeof *values);
    sort_items(sorted, count, sizeof *sorted, compare_doubles);
    return sorted[count * 3 / 4];
}

static void add_peer(struct meter *meter, double wait, double silence, double seconds_per_byte)
{
    size_t at = meter->successes++ % METER_PEERS, count = MIN(meter->successes, METER_PEERS);
    meter->waits[at] = wait;
    meter->silences[at] = silence;
    meter->seconds_per_byte[at] = seconds_per_byte;
    meter->resends = MAX(meter->resends - RESENDS_PER_SUCCESS, 0);
    if (count < FEWEST_PEERS)
        return;
    meter->most_lag = STRAGGLER_FACTOR * upper_quartile(meter->silences, count);
    meter->most_seconds_per_byte = STRAGGLER_FACTOR * upper_quartile(meter->seconds_per_byte, count);
}

/*
 * The total rate divided by the best rate of one connection is the number of connections that the link needs.
 * While each connection keeps its rate, their number thus doubles in every round. Once the link or the
 * processors are the limit, each connection slows down as others are added, and their number stays.
 */
static void add_to_round(struct meter *meter, double began, double now, uint64_t bytes, unsigned running)
{
    struct meter_round *round = &meter->round;
    if (began < round->began)
        return;
    round->count++;
    round->bytes += (double)bytes;
    round->seconds += now - began;
    round->running_sum += running;
    double mean_rate = round->bytes / round->seconds, mean_running = round->running_sum / round->count;
    if (round->count < MAX(mean_running / 2, FEWEST_IN_ROUND))
        return;
    if (meter->best_rate == 0)
        meter->expires = now + REMEASURE_SECONDS;
    meter->best_rate = MAX(meter->best_rate, mean_rate);
    double connections = HEADROOM * mean_running * mean_rate / meter->best_rate;
    if (now >= meter->expires) {
        meter->best_rate = 0;
        connections *= REMEASURING_FRACTION;
    } else if (mean_rate < CROWDED * meter->best_rate) {
        connections = MIN(connections, mean_running);
    }
    meter->connections = (unsigned)lround(connections);
    *round = (struct meter_round){.began = now};
}

void meter_end(struct metered *attempt, double now, uint64_t bytes, double wait)
{
    struct meter *meter = attempt->meter;
    double seconds = now - attempt->began;
    pthread_mutex_lock(&meter->lock);
    unsigned running = MAX(attempt->running, meter->running);
    meter->running--;
    if (bytes && seconds > 0)
        add_peer(meter, wait, attempt->longest_silence, seconds / (double)bytes);
    if (bytes >= LEAST_MEASURED_BYTES && seconds > 0)
        add_to_round(meter, attempt->began, now, bytes, running);
    pthread_mutex_unlock(&meter->lock);
}

double meter_latency(struct meter *meter)
{
    pthread_mutex_lock(&meter->lock);
    double least = meter->waits[0];
    for (size_t i = 1; i < MIN(meter->successes, METER_PEERS); i++)
        least = MIN(least, meter->waits[i]);
    pthread_mutex_unlock(&meter->lock);
    return least;
}
