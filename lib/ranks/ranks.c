#include "ranks/ranks.h"

#include <inttypes.h>
#include <string.h>

#include "base/random.h"
#include "engine/workers.h"
#include "format/limits.h"
#include "group/group.h"
#include "ranks/heartbeat.h"

enum { TIME_DIGITS = 12 };

/* A run id starts with the time, so that launches sort in the order in which they began. */
s3ckpt_status s3ckpt_new_run_id(char id[S3CKPT_RUN_ID_SIZE], s3ckpt_error *error)
{
    text_print(id, TIME_DIGITS + 1, "%012" PRIx64, (uint64_t)clock_wall_ms());
    return random_hex(id + TIME_DIGITS, S3CKPT_RUN_ID_SIZE - 1 - TIME_DIGITS, error);
}

static s3ckpt_status open_group(struct ranks *ranks, s3ckpt_options *options, s3ckpt_error *error)
{
    if (options->nccl_comm && options->collective)
        return fail(error, S3CKPT_INVALID, "give nccl_comm or collective, not both");
    if (options->nccl_comm) {
        TRY(group_open_nccl(&ranks->group, options->nccl_comm, options->timeout_seconds, error));
        if (options->world_size &&
            (options->world_size != ranks->group->world_size || options->rank != ranks->group->rank))
            return fail(error, S3CKPT_INVALID,
                        "the options say rank %d of %d, but the communicator says %d of %d", options->rank,
                        options->world_size, ranks->group->rank, ranks->group->world_size);
        options->rank = ranks->group->rank;
        options->world_size = ranks->group->world_size;
    }
    options->world_size += !options->world_size;
    if (options->world_size > LIMIT_RANKS || MIN(options->rank, options->coordinator) < 0 ||
        MAX(options->rank, options->coordinator) >= options->world_size)
        return fail(
            error, S3CKPT_INVALID,
            "rank %d and coordinator %d must be from 0 to world_size - 1, and world_size, now %d, at most %d",
            options->rank, options->coordinator, options->world_size, LIMIT_RANKS);
    if (options->collective)
        TRY(group_open_callbacks(&ranks->group, options->collective, options->rank, options->world_size,
                                 error));
    return S3CKPT_OK;
}

static s3ckpt_status agree_on_run(struct ranks *ranks, const s3ckpt_options *options, const struct call *call)
{
    if (options->run_id) {
        if (!run_id_valid(options->run_id))
            return fail(call->error, S3CKPT_INVALID,
                        "the run id must come from s3ckpt_new_run_id; a job's name or number will not do, "
                        "since it survives a requeue");
        memcpy(ranks->run_id, options->run_id, S3CKPT_RUN_ID_SIZE);
        return S3CKPT_OK;
    }
    if (options->world_size > 1 && !ranks->group)
        return fail(call->error, S3CKPT_INVALID,
                    "several ranks need one of nccl_comm, collective and run_id");
    s3ckpt_status made = is_coordinator(ranks) ? s3ckpt_new_run_id(ranks->run_id, call->error) : S3CKPT_OK;
    if (options->world_size > 1)
        TRY(ranks->group->ops->broadcast(ranks->group, ranks->run_id, S3CKPT_RUN_ID_SIZE - 1,
                                         options->coordinator, call));
    if (!made && !run_id_valid(ranks->run_id))
        return fail(call->error, S3CKPT_DEVICE, "the broadcast did not bring the coordinator's run id");
    return made;
}

s3ckpt_status ranks_join(struct ranks *ranks, s3ckpt_options *options, const struct call *call)
{
    TRY(open_group(ranks, options, call->error));
    ranks->rank = options->rank;
    ranks->world_size = options->world_size;
    ranks->coordinator = options->coordinator;
    ranks->timeout_seconds = options->timeout_seconds;
    TRY(agree_on_run(ranks, options, call));
    options->run_id = ranks->run_id;
    options->collective = NULL;
    return S3CKPT_OK;
}

s3ckpt_status ranks_start(struct ranks *ranks, struct store *store, struct log *log, s3ckpt_error *error)
{
    ranks->store = store;
    ranks->log = log;
    ranks->heartbeat = ranks->world_size > 1 ? heartbeat_new(ranks) : NULL;
    return ranks->heartbeat || ranks->world_size == 1 ? S3CKPT_OK : fail_threads(error);
}

s3ckpt_status ranks_relaunch(struct ranks *ranks, const char *run_id, s3ckpt_error *error)
{
    heartbeat_free(ranks->heartbeat);
    memcpy(ranks->run_id, run_id, S3CKPT_RUN_ID_SIZE);
    ranks->saves = ranks->exchanges = 0;
    return ranks_start(ranks, ranks->store, ranks->log, error);
}

void ranks_close(struct ranks *ranks)
{
    heartbeat_free(ranks->heartbeat);
    if (ranks->group)
        ranks->group->ops->close(ranks->group);
}
