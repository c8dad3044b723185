/*
 * In a shared restore the ranks gather their offers and form teams. Then, in each round, every member fetches
 * its packets, all ranks say whether they have failed, and the packets are broadcast while the next ones are
 * fetched.
 *
 * The gathered data alone decides which collectives a rank makes. A rank that fails goes on making them until
 * it has said so, which keeps the ranks in step.
 */
#include "restore/share.h"

#include <stdlib.h>
#include <string.h>

#include "ranks/exchange.h"
#include "restore/fetch.h"
#include "restore/packets.h"
#include "restore/teams.h"

enum { WINDOW_LIMIT = 32, SPARE_BLOCKS = 2 };

struct share {
    s3ckpt_checkpoint *checkpoint;
    struct engine *engine;
    struct ranks *ranks;
    struct read_plan *plan;
    struct packets packets;
    struct teams teams;
    struct offer *offers;
    int *order;
    bool *failed;
    char *blocks[2][WINDOW_LIMIT]; /* These hold this rank's packets for even and for odd rounds. */
    char *sink;                    /* This receives the packets that this rank has no use for. */
    struct staging staging;
    struct fetch_progress progress;
    bool stopped; /* Some rank has failed. */

    /*
     * This is the rank's first failure. Its message is in `call`, which must not be used again once `status`
     * is set.
     */
    s3ckpt_status status;
    const struct call *call;

    struct prefetch {
        struct task task;
        size_t round;
        struct cancel cancel;
        pthread_mutex_t lock;
        pthread_cond_t ended;
        bool running;
        s3ckpt_status status;
        s3ckpt_error error;
    } prefetch;
};

static void note_failure(struct share *share, s3ckpt_status status, const s3ckpt_error *error)
{
    if (status && !share->status) {
        error_copy(share->call->error, error);
        share->status = status;
    }
}

static void prefetch_run(struct task *task)
{
    struct share *share = CONTAINER_OF(task, struct share, prefetch.task);
    struct prefetch *prefetch = &share->prefetch;
    size_t first, count = team_turn(share->teams.own, prefetch->round, share->teams.own_place, &first);
    struct call call = {&prefetch->cancel, share->call->traffic, &prefetch->error};
    s3ckpt_status status = packets_fetch(&share->packets, share->checkpoint, share->plan, first, count,
                                         share->blocks[prefetch->round % 2], &call);
    pthread_mutex_lock(&prefetch->lock);
    prefetch->status = status;
    prefetch->running = false;
    pthread_cond_signal(&prefetch->ended);
    pthread_mutex_unlock(&prefetch->lock);
}

static void prefetch_start(struct share *share, size_t round)
{
    if (share->status || !share->teams.own || round >= share->teams.own->rounds)
        return;
    share->prefetch.round = round;
    share->prefetch.running = true;
    workers_submit(share->engine->compute, &share->prefetch.task);
}

/* Waits for the fetch in the background. An interrupt reaches it through the parent of its cancel. */
static s3ckpt_status prefetch_await(struct prefetch *prefetch, bool abandon)
{
    if (abandon)
        cancel_request(&prefetch->cancel);
    pthread_mutex_lock(&prefetch->lock);
    while (prefetch->running)
        cancel_wait(&prefetch->cancel, &prefetch->ended, &prefetch->lock, NULL);
    pthread_mutex_unlock(&prefetch->lock);
    return prefetch->status;
}

/* A rank that is short of memory offers nothing, and reads for itself. */
static struct offer make_offer(struct share *share)
{
    const struct engine *engine = share->engine;
    struct packets *packets = &share->packets;
    uint64_t devices = share->plan->devices;
    if (!packets_pack(packets, share->plan, pool_block_size(engine->pool)) || !packets->ends.count)
        return (struct offer){0};
    size_t window = MIN(WINDOW_LIMIT, packets->ends.count / 2 + 1), blocks;
    size_t spare = MAX(SPARE_BLOCKS, devices ? MIN(engine_peak_connections(engine, share->plan->bytes), share->plan->reads.count) : 0);
    if (pool_reserve(engine->pool, 2 * window + spare, devices ? __builtin_ctzll(devices) : DEVICE_HOST,
                     &blocks, &share->checkpoint->warnings, NULL) != S3CKPT_OK ||
        blocks < 2 + SPARE_BLOCKS)
        return (struct offer){0};
    return (struct offer){packets->fingerprint, packets->ends.count, packets->largest,
                          MIN(window, (blocks - SPARE_BLOCKS) / 2)};
}

/* Takes the window's blocks, and leaves the plan with the reads that are this rank's alone. */
static s3ckpt_status join_team(struct share *share, void *stream)
{
    struct read_plan *plan = share->plan;
    const struct call *call = share->call;
    for (size_t i = 0; i < 2 * share->teams.own->window; i++)
        TRY(pool_take(share->engine->pool, &share->blocks[i % 2][i / 2], call->cancel, call->error));
    for (uint64_t left = plan->devices; left; left &= left - 1)
        TRY(device_follow(share->engine->devices, __builtin_ctzll(left), stream, call->error));
    size_t kept = 0;
    for (size_t i = 0; i < plan->reads.count; i++) {
        share->progress.total += plan->reads.items[i].chunk.raw_size;
        if (!read_is_replicated(plan, &plan->reads.items[i]))
            plan->reads.items[kept++] = plan->reads.items[i];
    }
    plan->reads.count = kept;
    return S3CKPT_OK;
}

static s3ckpt_status read_alone(struct share *share, void *stream)
{
    if (share->teams.count && !(share->sink = calloc(1, share->teams.packet_size)))
        return fail_memory(share->call->error);
    if (!share->teams.own)
        return fetch_state(share->checkpoint, share->plan, stream, share->call);
    TRY(join_team(share, stream));
    prefetch_start(share, 0);
    return fetch_chunks(share->checkpoint, share->plan, NULL, &share->progress, share->call);
}

/*
 * Broadcasts one packet. `mine` is NULL unless this rank sends it. Only a failure of the collective is
 * returned.
 */
static s3ckpt_status pass_packet(struct share *share, const struct team *team, size_t number, int sender,
                                 const char *mine, const struct call *collective)
{
    struct engine *engine = share->engine;
    char *bytes = share->sink;
    if (team == share->teams.own && !share->status)
        share->status = staging_room(&share->staging, team->packet_size, &bytes, share->call);
    if (mine)
        memcpy(bytes, mine, team->packet_size);
    TRY(exchange_share(share->ranks, bytes, team->packet_size, sender, collective));
    if (bytes != share->sink) {
        uint64_t placed;
        share->status = packet_place(&share->packets, share->plan, number, bytes, &share->staging, &placed,
                                     share->call->error);
        log_progress(&engine->log, &share->progress.done, placed, share->progress.total);
    }
    return S3CKPT_OK;
}

static s3ckpt_status pass_round(struct share *share, size_t round, const struct call *collective)
{
    const struct teams *teams = &share->teams;
    for (const struct team *team = teams->items; team < teams->items + teams->count; team++)
        for (size_t place = 0; place < team->size; place++) {
            size_t first, count = team_turn(team, round, place, &first);
            bool sends = team == teams->own && place == teams->own_place;
            for (size_t i = 0; i < count; i++)
                TRY(pass_packet(share, team, first + i, team->members[place],
                                sends ? share->blocks[round % 2][i] : NULL, collective));
        }
    return S3CKPT_OK;
}

/* Only a failure of a collective is returned. Others are kept in share->status. */
static s3ckpt_status take_part(struct share *share, void *stream, const struct call *collective)
{
    const s3ckpt_options *options = share->engine->options;
    struct offer offer = make_offer(share);
    TRY(exchange_gather(share->ranks, &offer, share->offers, sizeof offer, collective));
    share->offers[options->rank] = offer;
    teams_form(&share->teams, share->offers, share->order, options->world_size, options->rank);
    share->status = read_alone(share, stream);

    for (size_t round = 0; round < share->teams.rounds; round++) {
        note_failure(share, prefetch_await(&share->prefetch, share->status), &share->prefetch.error);
        bool failed = share->status != S3CKPT_OK;
        TRY(exchange_gather(share->ranks, &failed, share->failed, sizeof failed, collective));
        share->stopped = failed || memchr(share->failed, true, (size_t)options->world_size);
        if (share->stopped)
            break;
        prefetch_start(share, round + 1);
        TRY(pass_round(share, round, collective));
    }
    return S3CKPT_OK;
}

static void end(struct share *share)
{
    s3ckpt_error error;
    prefetch_await(&share->prefetch, true);
    note_failure(share, staging_end(&share->staging, &error), &error);
    for (size_t i = 0; i < (size_t)2 * WINDOW_LIMIT; i++)
        if (share->blocks[i % 2][i / 2])
            pool_give(share->engine->pool, share->blocks[i % 2][i / 2]);
    packets_free(&share->packets);
    free(share->offers);
    free(share->order);
    free(share->failed);
    free(share->sink);
    pthread_cond_destroy(&share->prefetch.ended);
    pthread_mutex_destroy(&share->prefetch.lock);
}

s3ckpt_status restore_shared(s3ckpt_checkpoint *checkpoint, struct ranks *ranks, struct read_plan *plan,
                             void *stream, const struct call *call)
{
    struct engine *engine = checkpoint->engine;
    size_t world = (size_t)engine->options->world_size;
    if (!ranks->group || world == 1)
        return fetch_state(checkpoint, plan, stream, call);

    struct share share = {.checkpoint = checkpoint,
                          .engine = engine,
                          .ranks = ranks,
                          .plan = plan,
                          .call = call,
                          .staging.engine = engine,
                          .offers = calloc(world, sizeof *share.offers),
                          .order = calloc(world, sizeof *share.order),
                          .failed = calloc(world, sizeof *share.failed),
                          .prefetch = {.task.run = prefetch_run,
                                       .cancel.parent = call->cancel,
                                       .lock = PTHREAD_MUTEX_INITIALIZER,
                                       .ended = PTHREAD_COND_INITIALIZER}};
    s3ckpt_error error;
    s3ckpt_status status =
        share.offers && share.order && share.failed
            ? take_part(&share, stream, &(struct call){call->cancel, call->traffic, &error})
            : fail_memory(&error);
    note_failure(&share, status, &error);
    end(&share);
    if (share.status || !share.teams.own || share.stopped)
        return share.status;
    /* Only the numbers are left to set. */
    plan->reads.count = plan->devices = 0;
    return fetch_state(checkpoint, plan, stream, call);
}
