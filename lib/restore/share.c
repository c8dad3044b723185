/*
 * In a shared restore the ranks gather their offers and form teams. Then, in each round, every member fetches
 * its packets, all ranks say whether they have failed, and the packets are broadcast while the next ones are
 * fetched.
 *
 * Slices and replicas are shared by different sets of ranks, so each kind has its own teams and rounds.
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

enum { WINDOW_LIMIT = 32, SPARE_BLOCKS = 2, KINDS = NOT_SHARED };

struct shared_kind {
    struct packets packets;
    struct teams teams;
};

struct share {
    s3ckpt_checkpoint *checkpoint;
    struct engine *engine;
    struct ranks *ranks;
    struct read_plan *plan;
    struct shared_kind kinds[KINDS], *kind; /* The rounds are now those of `kind`. */
    struct offer *gathered, *offers;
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

    struct side_task prefetch;
    size_t prefetch_round;
};

static void note_failure(struct share *share, s3ckpt_status status, const s3ckpt_error *error)
{
    if (status && !share->status) {
        error_copy(share->call->error, error);
        share->status = status;
    }
}

static s3ckpt_status prefetch(void *user, const struct call *call)
{
    struct share *share = user;
    const struct teams *teams = &share->kind->teams;
    size_t first, count = team_turn(teams->own, share->prefetch_round, teams->own_place, &first);
    return packets_fetch(&share->kind->packets, share->checkpoint, share->plan, first, count,
                         share->blocks[share->prefetch_round % 2], call);
}

static void prefetch_start(struct share *share, size_t round)
{
    const struct team *own = share->kind->teams.own;
    if (share->status || !own || round >= own->rounds)
        return;
    share->prefetch_round = round;
    side_start(&share->prefetch, share->engine->compute, prefetch, share, share->call);
}

/* A rank that is short of memory offers nothing, and reads for itself. */
static struct offer make_offer(struct share *share, enum sharing sharing)
{
    const struct engine *engine = share->engine;
    struct packets *packets = &share->kinds[sharing].packets;
    uint64_t devices = share->plan->devices;
    if (!packets_pack(packets, share->plan, sharing, pool_block_size(engine->pool)) || !packets->ends.count)
        return (struct offer){0};
    size_t window = MIN(WINDOW_LIMIT, packets->ends.count / 2 + 1), blocks;
    size_t spare =
        MAX(SPARE_BLOCKS,
            devices ? MIN(engine_peak_connections(engine, share->plan->bytes), share->plan->reads.count) : 0);
    if (pool_reserve(engine->pool, 2 * window + spare, devices ? __builtin_ctzll(devices) : DEVICE_HOST,
                     &blocks, &share->checkpoint->warnings, NULL) != S3CKPT_OK ||
        blocks < 2 + SPARE_BLOCKS)
        return (struct offer){0};
    return (struct offer){packets->fingerprint, packets->ends.count, packets->largest,
                          MIN(window, (blocks - SPARE_BLOCKS) / 2)};
}

static bool in_team(const struct share *share, enum sharing sharing)
{
    return sharing != NOT_SHARED && share->kinds[sharing].teams.own;
}

static bool in_any_team(const struct share *share)
{
    return in_team(share, SHARED_BY_SLICES) || in_team(share, SHARED_BY_REPLICAS);
}

/* Takes the window's blocks, and leaves the plan with the reads that are this rank's alone. */
static s3ckpt_status join_teams(struct share *share, size_t window, void *stream)
{
    struct read_plan *plan = share->plan;
    const struct call *call = share->call;
    for (size_t i = 0; i < 2 * window; i++)
        TRY(pool_take(share->engine->pool, &share->blocks[i % 2][i / 2], call->cancel, call->error));
    for (uint64_t left = plan->devices; left; left &= left - 1)
        TRY(device_follow(share->engine->devices, __builtin_ctzll(left), stream, call->error));
    size_t kept = 0;
    FOR_EACH (const struct read, read, plan->reads) {
        bool shared = in_team(share, read_sharing(plan, read));
        if (shared || !read->for_others)
            share->progress.total += read->chunk.raw_size;
        if (!shared && !read->for_others)
            plan->reads.items[kept++] = *read;
    }
    plan->reads.count = kept;
    plan->slices_alone &= !in_team(share, SHARED_BY_SLICES);
    return S3CKPT_OK;
}

static s3ckpt_status read_alone(struct share *share, void *stream)
{
    size_t packet_size = 0, window = 0;
    for (size_t kind = 0; kind < KINDS; kind++) {
        const struct teams *teams = &share->kinds[kind].teams;
        packet_size = MAX(packet_size, teams->packet_size);
        window = MAX(window, teams->own ? teams->own->window : 0);
    }
    if (packet_size && !(share->sink = calloc(1, packet_size)))
        return fail_memory(share->call->error);
    if (!in_any_team(share))
        return fetch_state(share->checkpoint, share->plan, stream, share->call);
    TRY(join_teams(share, window, stream));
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
    if (team == share->kind->teams.own && !share->status)
        share->status = staging_room(&share->staging, team->packet_size, &bytes, share->call);
    if (mine)
        memcpy(bytes, mine, team->packet_size);
    TRY(exchange_share(share->ranks, bytes, team->packet_size, sender, collective));
    if (bytes != share->sink) {
        uint64_t placed;
        share->status = packet_place(&share->kind->packets, share->plan, number, bytes, &share->staging,
                                     &placed, share->call->error);
        log_progress(&engine->log, &share->progress.done, placed, share->progress.total);
    }
    return S3CKPT_OK;
}

static s3ckpt_status pass_round(struct share *share, size_t round, const struct call *collective)
{
    const struct teams *teams = &share->kind->teams;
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

static s3ckpt_status form_teams(struct share *share, const struct call *collective)
{
    const struct ranks *ranks = share->ranks;
    size_t world = (size_t)ranks->world_size;
    struct offer own[KINDS] = {make_offer(share, SHARED_BY_SLICES), make_offer(share, SHARED_BY_REPLICAS)};
    _Static_assert(sizeof own <= EXCHANGE_GATHER_LIMIT, "the offers must fit in one gather");
    TRY(exchange_gather(share->ranks, own, share->gathered, sizeof own, collective));
    for (size_t kind = 0; kind < KINDS; kind++) {
        for (size_t rank = 0; rank < world; rank++)
            share->offers[rank] = share->gathered[rank * KINDS + kind];
        share->offers[ranks->rank] = own[kind];
        teams_form(&share->kinds[kind].teams, share->offers, share->order + kind * world, ranks->world_size,
                   ranks->rank);
    }
    return S3CKPT_OK;
}

static s3ckpt_status run_rounds(struct share *share, const struct call *collective)
{
    for (size_t round = 0; round < share->kind->teams.rounds && !share->stopped; round++) {
        if (share->status)
            side_abandon(&share->prefetch);
        share->status = side_finish(&share->prefetch, share->status, share->call->error);
        bool failed = share->status != S3CKPT_OK;
        TRY(exchange_gather(share->ranks, &failed, share->failed, sizeof failed, collective));
        share->stopped = failed || memchr(share->failed, true, (size_t)share->ranks->world_size);
        if (!share->stopped) {
            prefetch_start(share, round + 1);
            TRY(pass_round(share, round, collective));
        }
    }
    return S3CKPT_OK;
}

/* Only a failure of a collective is returned. Others are kept in share->status. */
static s3ckpt_status take_part(struct share *share, void *stream, const struct call *collective)
{
    TRY(form_teams(share, collective));
    share->kind =
        &share->kinds[share->kinds[SHARED_BY_SLICES].teams.count ? SHARED_BY_SLICES : SHARED_BY_REPLICAS];
    share->status = read_alone(share, stream);
    TRY(run_rounds(share, collective));
    if (share->stopped || share->kind == &share->kinds[SHARED_BY_REPLICAS])
        return S3CKPT_OK;
    share->kind = &share->kinds[SHARED_BY_REPLICAS];
    prefetch_start(share, 0);
    return run_rounds(share, collective);
}

static void end(struct share *share)
{
    s3ckpt_error error;
    side_abandon(&share->prefetch);
    note_failure(share, staging_end(&share->staging, &error), &error);
    for (size_t i = 0; i < (size_t)2 * WINDOW_LIMIT; i++)
        if (share->blocks[i % 2][i / 2])
            pool_give(share->engine->pool, share->blocks[i % 2][i / 2]);
    for (size_t kind = 0; kind < KINDS; kind++)
        packets_free(&share->kinds[kind].packets);
    free(share->gathered);
    free(share->offers);
    free(share->order);
    free(share->failed);
    free(share->sink);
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
                          .gathered = calloc(KINDS * world, sizeof *share.gathered),
                          .order = calloc(KINDS * world, sizeof *share.order),
                          .failed = calloc(world, sizeof *share.failed)};
    s3ckpt_error error;
    s3ckpt_status status =
        share.gathered && share.offers && share.order && share.failed
            ? take_part(&share, stream, &(struct call){call->cancel, call->traffic, &error})
            : fail_memory(&error);
    note_failure(&share, status, &error);
    end(&share);
    if (share.status || !in_any_team(&share) || share.stopped)
        return share.status;
    /* Only the numbers are left to set. */
    plan->reads.count = plan->devices = 0;
    return fetch_state(checkpoint, plan, stream, call);
}
