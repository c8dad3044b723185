/*
 * The engine is the part of a root that moves bytes: its threads, its staging memory and its GPUs, sized to
 * this rank's share of the machine. It holds no store and knows nothing of other ranks.
 *
 * The trainer's thread opens and closes it. In between its members do not change, and any thread may use
 * them.
 */
#ifndef ENGINE_ENGINE_H
#define ENGINE_ENGINE_H

#include "base/log.h"
#include "engine/pool.h"
#include "engine/scratch.h"
#include "engine/workers.h"

struct store;

struct engine {
    const s3ckpt_options *options; /* These have their defaults filled in. */
    uint64_t process;              /* This is the process_identity of the process that opened it. */
    int cpus;                      /* This is the rank's share of the processors. */
    /* A transfer starts with one of these numbers of connections, and may grow to those in the options. */
    int nearby_connections, distant_connections;
    struct log log;
    struct buffer unheard_warnings;
    struct watchdog watchdog;
    struct devices *devices;
    struct pool *pool;
    struct workers *network; /* There is one thread for each connection. */
    struct workers *compute; /* These threads checksum and compress. */
    struct scratches scratches;
};

/* Sets up the log and the watchdog, which is enough for engine_enter. The engine borrows the options. */
s3ckpt_status engine_init(struct engine *engine, s3ckpt_options *options, s3ckpt_error *error);
/* Checks the limits in the options, fills in their defaults, and starts the threads. */
s3ckpt_status engine_start(struct engine *engine, s3ckpt_options *options, s3ckpt_error *error);
/* Ends the threads. */
void engine_stop(struct engine *engine);
/* Frees the memory, once no read callback can write to it any more. */
void engine_free(struct engine *engine);

/* Begins a public call. It refuses one in a forked child, and ties `cancel` to the `interrupted` option. */
s3ckpt_status engine_enter(const struct engine *engine, struct cancel *cancel, s3ckpt_error *error);

/* Returns how many connections should carry data, judging by the store's replies so far. */
size_t engine_connections(const struct engine *engine, struct store *store, bool writing);
/* Returns how many connections a transfer of this size may grow to, for reserving their staging memory. */
size_t engine_peak_connections(const struct engine *engine, uint64_t bytes);

#endif
