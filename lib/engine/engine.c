#include "engine/engine.h"

#include "base/descriptor.h"
#include "base/fork.h"
#include "engine/machine.h"
#include "format/limits.h"
#include "store/store.h"

enum { DEFAULT_TIMEOUT = 600, MOST_DEFAULT_THREADS = 16, MOST_THREADS = 1024 };
/* A restore applies every difference, and from a fast store four of them take nearly half as long as the
 * rest. */
enum { DEFAULT_CHAIN = 5 };

s3ckpt_status engine_init(struct engine *engine, s3ckpt_options *options, s3ckpt_error *error)
{
    if (!(options->timeout_seconds >= 0))
        return fail(error, S3CKPT_INVALID, "the timeout must not be negative");
    if (options->timeout_seconds == 0)
        options->timeout_seconds = DEFAULT_TIMEOUT;
    *engine =
        (struct engine){.options = options,
                        .process = process_identity(),
                        .log = {PTHREAD_MUTEX_INITIALIZER, options->user, options->log, options->progress,
                                &engine->watchdog, &engine->unheard_warnings, PTHREAD_MUTEX_INITIALIZER},
                        .watchdog.timeout_seconds = options->timeout_seconds};
    return S3CKPT_OK;
}

static s3ckpt_status choose_limits(struct engine *engine, s3ckpt_options *options, s3ckpt_error *error)
{
    engine->cpus = machine_cpus();
    if ((unsigned)options->connections > MOST_THREADS || (unsigned)options->threads > MOST_THREADS)
        return fail(error, S3CKPT_INVALID, "connections and threads must be from 1 to %d", MOST_THREADS);
    if (options->memory_budget && options->memory_budget < POOL_MIN_BUDGET)
        return fail(error, S3CKPT_INVALID, "the memory budget must be at least 4 MiB");
    if (options->part_size && (options->part_size < STORE_MIN_PART || options->part_size > 5 * GIB))
        return fail(error, S3CKPT_INVALID, "the part size must be from 5 MiB to 5 GiB");
    if ((unsigned)options->compression > S3CKPT_COMPRESS_COMPATIBLE)
        return fail(error, S3CKPT_INVALID, "the compression option is out of range");
    if ((unsigned)options->differing_replicas > S3CKPT_REPLICAS_FIRST)
        return fail(error, S3CKPT_INVALID, "the differing_replicas option is out of range");
    if (!options->longest_chain)
        options->longest_chain = DEFAULT_CHAIN;
    if (options->longest_chain < 2 || options->longest_chain > LIMIT_BASES + 1)
        return fail(error, S3CKPT_INVALID, "longest_chain must be from 2 to %d", LIMIT_BASES + 1);
    if (!options->threads)
        options->threads = MIN(engine->cpus, MOST_DEFAULT_THREADS);
    if (!options->memory_budget) {
        uint64_t share = machine_memory() / 4;
        options->memory_budget = MAX(share, POOL_MIN_BUDGET);
    }
    /* Unless the program asks for more connections, it keeps half of the descriptors that are free. */
    size_t descriptors = descriptors_available();
    int most = machine_connection_limit(options->connections ? descriptors : descriptors / 2);
    if (options->connections > most) {
        log_print(
            &engine->log, S3CKPT_LOG_WARNING,
            "using %d connections instead of %d, since only %zu more files may be opened; raise ulimit -n",
            most, options->connections, descriptors);
        options->connections = most;
    }
    engine->nearby_connections = engine->distant_connections = options->connections;
    if (!options->connections) {
        options->connections = MIN(machine_most_connections(options->memory_budget, engine->cpus), most);
        engine->distant_connections = machine_distant_connections(options->world_size, options->connections);
        engine->nearby_connections = machine_nearby_connections(engine->cpus, engine->distant_connections);
    }
    return S3CKPT_OK;
}

s3ckpt_status engine_start(struct engine *engine, s3ckpt_options *options, s3ckpt_error *error)
{
    TRY(choose_limits(engine, options, error));
    engine->devices = devices_new();
    engine->pool = engine->devices ? pool_new(options->memory_budget, engine->devices, &engine->log) : NULL;
    engine->network = workers_new("s3ckpt-network", options->connections, true);
    engine->compute = workers_new("s3ckpt-encode", options->threads, true);
    if (!engine->pool || !engine->network || !engine->compute)
        return fail_threads(error);
    workers_set_width(engine->network, engine->distant_connections);
    return S3CKPT_OK;
}

void engine_stop(struct engine *engine)
{
    workers_free(engine->compute);
    workers_free(engine->network);
}

static void free_pool(void *pool, atomic_uint *progress)
{
    struct devices *devices = pool_devices(pool);
    pool_free(pool, progress);
    devices_free(devices);
}

void engine_free(struct engine *engine)
{
    if (!engine->pool)
        devices_free(engine->devices);
    else if (device_may_be_in_use())
        workers_run_unless_stuck(free_pool, engine->pool, DEVICE_RELEASE_SECONDS);
    else
        free_pool(engine->pool, NULL);
    scratches_free(&engine->scratches);
    buffer_free(&engine->unheard_warnings);
}

s3ckpt_status engine_enter(const struct engine *engine, struct cancel *cancel, s3ckpt_error *error)
{
    if (engine->process != process_identity())
        return fail(error, S3CKPT_INVALID, "this root was opened before a fork; open another in the child");
    descriptors_reserve_standard();
    *cancel = (struct cancel){
        .interrupted = engine->options->interrupted, .user = engine->options->user, .owner = pthread_self()};
    return S3CKPT_OK;
}

size_t engine_connections(const struct engine *engine, struct store *store, bool writing)
{
    size_t first =
        (size_t)(store_is_distant(store) ? engine->distant_connections : engine->nearby_connections);
    size_t useful = store->ops->useful_connections ? store->ops->useful_connections(store, writing) : 0;
    return MIN(MAX(first, useful), (size_t)engine->options->connections);
}

/* Another connection pays for its memory only if it has several requests to make. */
size_t engine_peak_connections(const struct engine *engine, uint64_t bytes)
{
    return MIN(MAX(bytes / (128 * MIB), (size_t)engine->distant_connections),
               (size_t)engine->options->connections);
}
