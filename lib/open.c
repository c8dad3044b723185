#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/fork.h"
#include "base/random.h"
#include "format/limits.h"
#include "group/group.h"
#include "notes/pulse.h"
#include "pipeline/machine.h"
#include "pipeline/pool.h"
#include "retain/damage.h"
#include "retain/retain.h"
#include "save/saver.h"

enum { DEFAULT_TIMEOUT = 600, MOST_DEFAULT_THREADS = 16, MOST_THREADS = 1024, TIME_DIGITS = 12 };

const char *s3ckpt_version(void)
{
    return S3CKPT_VERSION;
}

/* It starts with the time, so that a listing shows launches in order. */
s3ckpt_status s3ckpt_new_run_id(char id[S3CKPT_RUN_ID_SIZE], s3ckpt_error *error)
{
    text_print(id, TIME_DIGITS + 1, "%012" PRIx64, (uint64_t)clock_wall_ms());
    return random_hex(id + TIME_DIGITS, S3CKPT_RUN_ID_SIZE - 1 - TIME_DIGITS, error);
}

static s3ckpt_status open_group(s3ckpt_root *root, s3ckpt_error *error)
{
    s3ckpt_options *options = &root->options;
    if (options->nccl_comm && options->collective)
        return fail(error, S3CKPT_INVALID, "give nccl_comm or collective, not both");
    if (options->nccl_comm) {
        TRY(group_open_nccl(&root->group, options->nccl_comm, options->timeout_seconds, error));
        if (options->world_size &&
            (options->world_size != root->group->world_size || options->rank != root->group->rank))
            return fail(error, S3CKPT_INVALID,
                        "the options say rank %d of %d, but the communicator says %d of %d", options->rank,
                        options->world_size, root->group->rank, root->group->world_size);
        options->rank = root->group->rank;
        options->world_size = root->group->world_size;
    }
    options->world_size += !options->world_size;
    if (options->world_size > LIMIT_RANKS || MIN(options->rank, options->coordinator) < 0 ||
        MAX(options->rank, options->coordinator) >= options->world_size)
        return fail(
            error, S3CKPT_INVALID,
            "rank %d and coordinator %d must be from 0 to world_size - 1, and world_size, now %d, at most %d",
            options->rank, options->coordinator, options->world_size, LIMIT_RANKS);
    if (options->collective)
        TRY(group_open_callbacks(&root->group, options->collective, options->rank, options->world_size,
                                 error));
    return S3CKPT_OK;
}

static s3ckpt_status agree_on_run(s3ckpt_root *root, const struct call *call)
{
    const s3ckpt_options *options = &root->options;
    if (options->run_id) {
        if (!run_id_valid(options->run_id))
            return fail(call->error, S3CKPT_INVALID,
                        "the run id must come from s3ckpt_new_run_id; a job's name or number will not do, "
                        "since it survives a requeue");
        memcpy(root->run_id, options->run_id, S3CKPT_RUN_ID_SIZE);
        return S3CKPT_OK;
    }
    if (options->world_size > 1 && !root->group)
        return fail(call->error, S3CKPT_INVALID,
                    "several ranks need one of nccl_comm, collective and run_id");
    s3ckpt_status made = root_coordinates(root) ? s3ckpt_new_run_id(root->run_id, call->error) : S3CKPT_OK;
    if (options->world_size > 1)
        TRY(root->group->ops->broadcast(root->group, root->run_id, S3CKPT_RUN_ID_SIZE - 1,
                                        options->coordinator, call));
    if (!made && !run_id_valid(root->run_id))
        return fail(call->error, S3CKPT_DEVICE, "the broadcast did not bring the coordinator's run id");
    return made;
}

static s3ckpt_status own_text(s3ckpt_root *root, const char **text, s3ckpt_error *error)
{
    size_t number;
    if (!*text)
        return S3CKPT_OK;
    if (!table_intern(&root->texts, *text, strlen(*text), &number))
        return fail_memory(error);
    *text = root->texts.keys.items[number].data;
    return S3CKPT_OK;
}

static s3ckpt_status take_policy(s3ckpt_root *root, s3ckpt_error *error)
{
    s3ckpt_options *options = &root->options;
    if (!options->policy && !options->keep)
        return S3CKPT_OK;
    TRY(options_copy(&root->policy, sizeof root->policy, options->policy, "s3ckpt_policy", error));
    if (options->keep && root->policy.keep && options->keep != root->policy.keep)
        return fail(error, S3CKPT_INVALID, "keep and policy->keep differ; give only one");
    if (options->keep)
        root->policy.keep = options->keep;
    options->policy = &root->policy;
    TRY(own_text(root, &root->policy.metric, error));
    return retain_check_policy(&root->policy, error);
}

static s3ckpt_status take_limits(s3ckpt_root *root, s3ckpt_error *error)
{
    s3ckpt_options *options = &root->options;
    root->cpus = machine_cpus();
    if ((unsigned)options->connections > MOST_THREADS || (unsigned)options->threads > MOST_THREADS)
        return fail(error, S3CKPT_INVALID, "connections and threads must be from 1 to %d", MOST_THREADS);
    if (options->memory_budget && options->memory_budget < POOL_MIN_BUDGET)
        return fail(error, S3CKPT_INVALID, "the memory budget must be at least 4 MiB");
    if (options->part_size && (options->part_size < STORE_MIN_PART || options->part_size > 5 * GIB))
        return fail(error, S3CKPT_INVALID, "the part size must be from 5 MiB to 5 GiB");
    if ((unsigned)options->compression > S3CKPT_COMPRESS_OFF)
        return fail(error, S3CKPT_INVALID, "the compression option is out of range");
    if ((unsigned)options->differing_replicas > S3CKPT_REPLICAS_FIRST)
        return fail(error, S3CKPT_INVALID, "the differing_replicas option is out of range");
    if (!options->threads)
        options->threads = MIN(root->cpus, MOST_DEFAULT_THREADS);
    if (!options->memory_budget) {
        uint64_t share = machine_memory() / 4;
        options->memory_budget = MAX(share, POOL_MIN_BUDGET);
    }
    /* Unless the program asks for more connections, it keeps half of the descriptors that are free. */
    size_t descriptors = descriptors_available();
    int most = machine_connection_limit(options->connections ? descriptors : descriptors / 2);
    if (options->connections > most) {
        log_print(
            &root->log, S3CKPT_LOG_WARNING,
            "using %d connections instead of %d, since only %zu more files may be opened; raise ulimit -n",
            most, options->connections, descriptors);
        options->connections = most;
    }
    root->nearby_connections = options->connections;
    if (!options->connections) {
        options->connections = MIN(machine_connections(options->memory_budget, options->world_size), most);
        root->nearby_connections = machine_nearby_connections(root->cpus, options->connections);
    }
    return S3CKPT_OK;
}

/* Copies the S3 options and their strings, for opening other stores with them later. */
static s3ckpt_status take_s3_options(s3ckpt_root *root, s3ckpt_error *error)
{
    s3ckpt_s3_options *s3 = &root->s3;
    TRY(options_copy(s3, sizeof *s3, root->options.s3, "s3ckpt_s3_options", error));
    root->options.s3 = s3;
    const char **texts[] = {&s3->endpoint,          &s3->region,        &s3->profile,   &s3->access_key_id,
                            &s3->secret_access_key, &s3->session_token, &s3->ca_bundle, &s3->storage_class,
                            &s3->encryption,        &s3->kms_key_id};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        TRY(own_text(root, texts[i], error));
    return S3CKPT_OK;
}

static s3ckpt_status set_up(s3ckpt_root *root, const char *url, const s3ckpt_options *given,
                            s3ckpt_error *error)
{
    s3ckpt_options *options = &root->options;
    struct cancel cancel;
    TRY(options_copy(options, sizeof *options, given, "s3ckpt_options", error));
    root->log = (struct log){PTHREAD_MUTEX_INITIALIZER, options->user, options->log, options->progress,
                             &root->watchdog};
    if (!(options->timeout_seconds >= 0))
        return fail(error, S3CKPT_INVALID, "the timeout must not be negative");
    if (options->timeout_seconds == 0)
        options->timeout_seconds = DEFAULT_TIMEOUT;
    root->watchdog.timeout_seconds = options->timeout_seconds;
    /* The collective comes first, so that a rank which fails further on leaves no other waiting in it. */
    TRY(open_group(root, error));
    TRY(root_enter(root, &cancel, error));
    TRY(agree_on_run(root, &(struct call){.cancel = &cancel, .error = error}));
    options->run_id = root->run_id;
    options->collective = NULL;

    const char *name_template = options->name_template ? options->name_template : DEFAULT_TEMPLATE;
    TRY(template_check(name_template, error));
    text_print(root->name_template, NAME_SIZE, "%s", name_template);
    options->name_template = root->name_template;
    TRY(take_policy(root, error));
    TRY(take_limits(root, error));
    TRY(take_s3_options(root, error));
    if (!url)
        return fail(error, S3CKPT_INVALID, "the URL is NULL");
    TRY(store_open(&root->store, url, options->s3, &root->log, error));
    root->store->watchdog = &root->watchdog;

    root->devices = devices_new(&root->log);
    root->pool = root->devices ? pool_new(options->memory_budget, root->devices, &root->log) : NULL;
    root->network = workers_new("s3ckpt-network", options->connections, true);
    root->compute = workers_new("s3ckpt-encode", options->threads, true);
    root->pulse = options->world_size > 1 ? pulse_new(root) : NULL;
    if (!root->pool || !root->network || !root->compute || (options->world_size > 1 && !root->pulse))
        return fail(error, S3CKPT_NO_MEMORY, "out of memory, or cannot start threads");
    return S3CKPT_OK;
}

/* Waits for the threads that call read callbacks, and frees what they use. */
static void *free_root(void *argument)
{
    s3ckpt_root *root = argument;
    saver_free(root);
    pool_free(root->pool);
    if (root->devices)
        devices_free(root->devices);
    scratches_free(&root->scratches);
    damage_forget_all(root);
    buffer_free(&root->restored_warnings);
    table_free(&root->texts);
    free(root);
    return NULL;
}

static void tear_down(s3ckpt_root *root)
{
    pulse_free(root->pulse);
    workers_free(root->compute);
    workers_free(root->network);
    if (root->store)
        root->store->ops->close(root->store);
    if (root->group)
        root->group->ops->close(root->group);
    if (!watchdog_is_inside(&root->watchdog, WATCHED_READ_CALLBACK)) {
        free_root(root);
        return;
    }
    /* A save gave up on this callback. The memory that it may write is freed if it ever returns. */
    root->log.message = NULL;
    workers_run_detached(free_root, root);
}

s3ckpt_status s3ckpt_open(s3ckpt_root **out, const char *url, const s3ckpt_options *options,
                          s3ckpt_error *error)
{
    s3ckpt_root *root = *out = calloc(1, sizeof *root);
    if (!root)
        return fail_memory(error);
    descriptors_reserve_standard();
    /* Jansson seeds itself on first use. A child that was forked meanwhile would wait for that seed for ever.
     */
    fork_block();
    json_object_seed(0);
    fork_unblock();
    root->process = process_identity();
    root->highest_step = S3CKPT_NO_STEP;
    s3ckpt_status status = set_up(root, url, options, error);
    if (status) {
        tear_down(root);
        *out = NULL;
    }
    return status;
}

s3ckpt_status s3ckpt_close(s3ckpt_root *root, s3ckpt_error *error)
{
    struct cancel cancel;
    if (root_enter(root, &cancel, NULL) != S3CKPT_OK)
        return S3CKPT_OK;
    s3ckpt_status drained = saver_drain(root, &cancel, error);
    s3ckpt_status reaped = saver_reap(root, NULL, error);
    tear_down(root);
    return reaped ? reaped : drained;
}

s3ckpt_status s3ckpt_use_stream(s3ckpt_root *root, int device, void *stream, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    if (device < 0 || device >= DEVICE_LIMIT)
        return fail(error, S3CKPT_INVALID, "the device must be from 0 to %d", DEVICE_LIMIT - 1);
    return device_use_stream(root->devices, device, stream, error);
}
