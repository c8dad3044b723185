/*
 * A meter watches one kind of request, such as reads of bulk data. From the requests that have lately
 * succeeded, it tells whether a running one is a straggler, and how many connections are worth using.
 * Its functions make no requests and read no clock.
 */
#ifndef S3_METER_H
#define S3_METER_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { METER_PEERS = 32 };

/* A zeroed meter has seen nothing. Any number of threads may share one. */
struct meter {
    /* A straggler exceeds these limits. They are 0 until enough requests have succeeded. */
    _Atomic double most_lag, most_seconds_per_byte;

    atomic_uint connections; /* So many are worth using. It is 0 until a round has been measured. */

    pthread_mutex_t lock; /* It guards the members below. */
    unsigned running;
    uint64_t successes;
    /* These rings describe the latest successes. */
    double waits[METER_PEERS], silences[METER_PEERS], seconds_per_byte[METER_PEERS];
    double resends; /* Each straggler adds one, and each success pays off a fraction. */

    /* A round of measurement counts only transfers that began after it did. */
    struct meter_round {
        double began, bytes, seconds, running_sum;
        unsigned count;
    } round;
    double best_rate; /* This is the highest mean rate of a connection in any round. */
    double expires;   /* The first round that ends after this time forgets `best_rate`. */
};

/* This follows one attempt at a request. */
struct metered {
    /* The caller sets these, and zeroes the rest. */
    struct meter *meter;
    double least_patience; /* The attempt may always lag by this many seconds. */
    double first_patience; /* It may lag by this many while it has too few peers. */

    double began, lag, silence, longest_silence;
    unsigned running;
};

void meter_begin(struct metered *attempt, double now);
/*
 * Records that the attempt waited for the network, and then moved some bytes or none. Returns true if it is a
 * straggler that should be dropped and sent again. That is allowed for about one request in twenty.
 */
bool meter_observe(struct metered *attempt, double waited, uint64_t bytes);
/* `bytes` is all that a successful attempt moved, or 0 after a failure. `wait` is its time to the reply. */
void meter_end(struct metered *attempt, double now, uint64_t bytes, double wait);

/* Returns the shortest wait among the latest successes, or 0 if there are none. */
double meter_latency(struct meter *meter);

#endif
