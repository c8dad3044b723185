#include "restore/fetch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "codec/crc32c.h"
#include "restore/differences.h"
#include "restore/mirror.h"
#include "restore/staging.h"
#include "series/records.h"

/* Skipping fewer bytes than this is cheaper than another request. */
#define WIDEST_GAP (128 * KIB)
#define SHORTEST_RUN (4 * MIB)
#define LONGEST_RUN (32 * MIB)
/* So many bytes of differences are in memory at a time, or a quarter of the budget if that is less. */
#define HELD_DIFFERENCES (512 * MIB)

struct chunk_fetch {
    s3ckpt_checkpoint *checkpoint;
    const struct read_plan *plan;
    uint8_t *damaged;
    struct fetch_progress *progress;
    /* This holds the number of each run's first read, and then the end of the last run. */
    ARRAY(size_t) runs;
    size_t first_run; /* The runs from this one on are being fetched, and these are their differences. */
    struct differences differences;
};

/* A receiver takes the bytes of one request, and fills the chunks of the reads from `next` up to `end`. */
struct receiver {
    const struct chunk_fetch *fetch;
    const struct call *call;
    struct scratch *scratch;
    const struct differences *differences;
    struct staging staging;
    ARRAY(size_t) failed; /* The chunks of these reads did not pass their check. */
    size_t *bad_layer;    /* While one of them is fetched again, this learns at which layer it fails. */

    size_t next, end;
    uint64_t position;
    /* These describe the chunk that is arriving. The reads from `next` up to `shared_end` all want it. */
    size_t shared_end, filled;
    char *raw; /* Its raw bytes go here. This is NULL until it has begun. */
    bool in_place;
    uint32_t crc;
};

static bool is_zeros(const struct read *read)
{
    return read->chunk.codec == CODEC_ZEROS;
}

static bool same_object(const struct read *a, const struct read *b)
{
    return is_zeros(a) == is_zeros(b) &&
           (is_zeros(a) ||
            (a->writer == b->writer && a->chunk.base == b->chunk.base && a->chunk.object == b->chunk.object));
}

static bool same_chunk(const struct read *a, const struct read *b)
{
    const struct chunk *x = &a->chunk, *y = &b->chunk;
    return same_object(a, b) && x->offset == y->offset && x->stored_size == y->stored_size &&
           x->raw_size == y->raw_size && x->crc32c == y->crc32c && x->codec == y->codec &&
           digest_compare(&x->digest, &y->digest) == 0;
}

static int compare_reads(const void *left, const void *right)
{
    const struct read *a = left, *b = right;
    if (is_zeros(a) != is_zeros(b))
        return is_zeros(a) ? 1 : -1;
    if (a->writer != b->writer)
        return COMPARE(a->writer, b->writer);
    const struct chunk *x = &a->chunk, *y = &b->chunk;
    if (x->base != y->base)
        return COMPARE(x->base, y->base);
    if (x->object != y->object)
        return COMPARE(x->object, y->object);
    return x->offset != y->offset ? COMPARE(x->offset, y->offset) : digest_compare(&x->digest, &y->digest);
}

/* Bytes that are read again at once, to be copied or to get their differences, should stay in the cache. */
static enum cache_use cache_use_for(const struct receiver *receiver, const struct chunk *chunk)
{
    return receiver->raw == receiver->scratch->raw || wire_more(&chunk->differences) ? KEEP_IN_CACHE
                                                                                     : BYPASS_CACHE;
}

/* Picks where the raw bytes go: the target itself if they are one run of its host memory, else a buffer. */
static s3ckpt_status begin_chunk(struct receiver *receiver)
{
    const struct read_plan *plan = receiver->fetch->plan;
    const struct read *read = &plan->reads.items[receiver->next];
    bool for_device = false;
    size_t end = receiver->next;
    do {
        const struct read_target *target = plan->origins.items[plan->reads.items[end++].origin].target;
        for_device |= target && target->device != DEVICE_HOST;
    } while (end < receiver->end && same_chunk(read, &plan->reads.items[end]));
    receiver->shared_end = end;
    receiver->filled = 0;
    receiver->crc = 0;
    receiver->in_place = false;
    if (for_device)
        return staging_room(&receiver->staging, read->chunk.raw_size, &receiver->raw, receiver->call);
    const struct origin *origin = &plan->origins.items[read->origin];
    char *place = origin->target
                      ? view_run(&origin->target->view, &origin->piece, read->start, read->chunk.raw_size)
                      : NULL;
    receiver->in_place = place != NULL;
    receiver->raw = place ? place : receiver->scratch->raw;
    return S3CKPT_OK;
}

static s3ckpt_status end_chunk(struct receiver *receiver, s3ckpt_error *error)
{
    const struct chunk_fetch *fetch = receiver->fetch;
    const struct read *reads = fetch->plan->reads.items;
    const struct chunk *chunk = &reads[receiver->next].chunk;
    s3ckpt_status decoded = S3CKPT_OK;
    if (receiver->bad_layer)
        *receiver->bad_layer = 0;
    if (chunk->codec != CODEC_RAW)
        decoded = codec_decode(receiver->scratch->coder, chunk->codec, receiver->scratch->stored,
                               chunk->stored_size, receiver->raw, chunk->raw_size,
                               cache_use_for(receiver, chunk), &receiver->crc);
    if (!decoded)
        decoded = differences_apply(receiver->differences, receiver->scratch->coder, &reads[receiver->next],
                                    receiver->raw, receiver->crc, receiver->bad_layer);
    if (decoded == S3CKPT_NO_MEMORY)
        return fail_memory(error);
    bool good = !decoded;
    size_t first = receiver->next;
    for (; receiver->next < receiver->shared_end; receiver->next++) {
        if (!good && !array_push(&receiver->failed, receiver->next))
            return fail_memory(error);
        const struct read *read = &reads[receiver->next];
        if (good && !(receiver->in_place && receiver->next == first))
            TRY(staging_place(&receiver->staging, &fetch->plan->origins.items[read->origin], read,
                              receiver->raw, error));
    }
    receiver->raw = NULL;
    if (good && fetch->progress)
        log_progress(&fetch->checkpoint->engine->log, &fetch->progress->done,
                     (uint64_t)chunk->raw_size * (receiver->next - first), fetch->progress->total);
    return S3CKPT_OK;
}

static void take_bytes(struct receiver *receiver, const struct chunk *chunk, const char *bytes, size_t size)
{
    bool raw = chunk->codec == CODEC_RAW;
    char *to = (raw ? receiver->raw : receiver->scratch->stored) + receiver->filled;
    if (raw) /* The checksum is cheapest now, while the bytes are in the cache. */
        receiver->crc = crc32c(receiver->crc, bytes, size);
    if (raw && cache_use_for(receiver, chunk) == BYPASS_CACHE)
        transfer_on_host_uncached(
            &(struct transfer){.to = (uintptr_t)to, .from = (uintptr_t)bytes, .run = size});
    else
        memcpy(to, bytes, size);
    receiver->filled += size;
}

static s3ckpt_status receive(void *user, const void *data, size_t size, s3ckpt_error *error)
{
    struct receiver *receiver = user;
    const char *bytes = data;
    while (size && receiver->next < receiver->end) {
        const struct chunk *chunk = &receiver->fetch->plan->reads.items[receiver->next].chunk;
        bool gap = receiver->position < chunk->offset;
        if (!gap && !receiver->raw) {
            s3ckpt_status status = begin_chunk(receiver);
            if (status)
                return error_copy(error, receiver->call->error);
        }
        size_t taken =
            MIN(size, gap ? chunk->offset - receiver->position : chunk->stored_size - receiver->filled);
        if (!gap) {
            struct watchdog *watchdog = &receiver->fetch->checkpoint->engine->watchdog;
            watchdog_enter(watchdog, WATCHED_MEMORY);
            take_bytes(receiver, chunk, bytes, taken);
            watchdog_leave(watchdog, WATCHED_MEMORY);
            if (receiver->filled == chunk->stored_size)
                TRY(end_chunk(receiver, error));
        }
        receiver->position += taken;
        bytes += taken;
        size -= taken;
    }
    return S3CKPT_OK;
}

static s3ckpt_status request(struct receiver *receiver, size_t first, size_t end)
{
    s3ckpt_checkpoint *checkpoint = receiver->fetch->checkpoint;
    const struct read *from = &receiver->fetch->plan->reads.items[first], *last = from + (end - first - 1);
    receiver->next = first;
    receiver->end = end;
    receiver->position = from->chunk.offset;
    if (!is_zeros(from)) {
        struct store *store = checkpoint->reader;
        uint64_t size = last->chunk.offset + last->chunk.stored_size - from->chunk.offset;
        atomic_fetch_add(&checkpoint->stored_bytes, size);
        TRY(store->ops->get(
            store, checkpoint_data_key(checkpoint, from->writer, from->chunk.base, from->chunk.object).text,
            from->chunk.offset, size, receive, receiver, receiver->call));
        return receiver->next == end
                   ? S3CKPT_OK
                   : fail(receiver->call->error, S3CKPT_IO_ERROR, "the store ended a read early");
    }
    while (receiver->next < end) {
        TRY(begin_chunk(receiver));
        TRY(end_chunk(receiver, receiver->call->error));
    }
    return S3CKPT_OK;
}

static s3ckpt_status request_with_differences(struct receiver *receiver, size_t number, size_t *bad_layer)
{
    const struct chunk_fetch *fetch = receiver->fetch;
    SCOPED(differences_free) struct differences own = {0};
    TRY(differences_fetch(&own, fetch->checkpoint, &fetch->plan->reads.items[number], 1, receiver->call));
    receiver->differences = &own;
    receiver->bad_layer = bad_layer;
    s3ckpt_status status = request(receiver, number, number + 1);
    receiver->differences = &fetch->differences;
    receiver->bad_layer = NULL;
    return status;
}

/* The network can flip bits too, so a chunk is damaged only if it fails every time. */
static s3ckpt_status fetch_again(struct receiver *receiver, size_t number)
{
    const struct chunk_fetch *fetch = receiver->fetch;
    size_t failures = receiver->failed.count, bad_layer = 0;
    store_forget(fetch->checkpoint->reader);
    for (int attempt = 1; attempt < FETCH_ATTEMPTS; attempt++) {
        atomic_fetch_add(&fetch->checkpoint->traffic.retries, 1);
        TRY(request_with_differences(receiver, number, &bad_layer));
        if (receiver->failed.count == failures)
            return S3CKPT_OK;
        receiver->failed.count = failures;
    }
    const struct read *read = &fetch->plan->reads.items[number];
    struct layer layer;
    chunk_layer(&read->chunk, bad_layer, &layer);
    checkpoint_flag_base(fetch->checkpoint, read->writer, layer.base, receiver->call);
    if (fetch->damaged) {
        fetch->damaged[number] = (uint8_t)(bad_layer + 1);
        return S3CKPT_OK;
    }
    error_set(receiver->call->error, S3CKPT_DAMAGED,
              "the chunk of \"%s\" at byte %" PRIu64 " fails its checksum",
              fetch->plan->origins.items[read->origin].name, layer.offset);
    return record_blame(fetch->checkpoint->series->store,
                        checkpoint_data_key(fetch->checkpoint, read->writer, layer.base, layer.object).text,
                        S3CKPT_DAMAGED, receiver->call->error);
}

static s3ckpt_status fetch_run(void *user, size_t run, const struct call *call)
{
    const struct chunk_fetch *fetch = user;
    struct engine *engine = fetch->checkpoint->engine;
    struct receiver receiver = {.fetch = fetch,
                                .call = call,
                                .differences = &fetch->differences,
                                .scratch = scratch_take(&engine->scratches),
                                .staging.engine = engine};
    if (!receiver.scratch)
        return fail_memory(call->error);
    const size_t *bounds = &fetch->runs.items[fetch->first_run + run];
    s3ckpt_status status = request(&receiver, bounds[0], bounds[1]);
    for (size_t i = 0; !status && i < receiver.failed.count; i++)
        status = fetch_again(&receiver, receiver.failed.items[i]);
    s3ckpt_status ended = staging_end(&receiver.staging, status ? NULL : call->error);
    atomic_fetch_add(&fetch->checkpoint->copy_micros, (uint64_t)(receiver.staging.waited * 1e6));
    scratch_give(&engine->scratches, receiver.scratch);
    free(receiver.failed.items);
    return status ? status : ended;
}

static uint64_t raw_bytes(const struct read_plan *plan)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->reads.count; i++)
        bytes += plan->reads.items[i].chunk.raw_size;
    return bytes;
}

static bool joins(const struct read *last, const struct read *next)
{
    uint64_t end = last->chunk.offset + last->chunk.stored_size;
    return same_object(last, next) &&
           (is_zeros(next) || (next->chunk.offset >= end && next->chunk.offset - end <= WIDEST_GAP));
}

/*
 * Cuts the reads into runs of one request each. Runs are long enough to hide a request's latency, and short
 * enough to keep every connection busy to the end.
 */
static bool cut_runs(struct chunk_fetch *fetch, size_t connections)
{
    const struct read *reads = fetch->plan->reads.items;
    uint64_t share = raw_bytes(fetch->plan) / (2 * connections);
    uint64_t longest = MIN(MAX(share, SHORTEST_RUN), LONGEST_RUN), length = 0;
    for (size_t i = 0; i < fetch->plan->reads.count; i++) {
        if (i && same_chunk(&reads[i - 1], &reads[i]))
            continue;
        if (!i || length >= longest || !joins(&reads[i - 1], &reads[i])) {
            if (!array_push(&fetch->runs, i))
                return false;
            length = 0;
        }
        length += reads[i].chunk.raw_size;
    }
    return array_push(&fetch->runs, fetch->plan->reads.count);
}

static size_t fetch_width(void *user)
{
    const s3ckpt_checkpoint *checkpoint = ((const struct chunk_fetch *)user)->checkpoint;
    return engine_connections(checkpoint->engine, checkpoint->series->store, false);
}

/* Fetches as many runs at a time as there is room for the differences of. */
static s3ckpt_status fetch_runs(struct chunk_fetch *fetch, const struct call *call)
{
    const struct engine *engine = fetch->checkpoint->engine;
    const struct read *reads = fetch->plan->reads.items;
    const size_t *starts = fetch->runs.items;
    uint64_t room = MIN(engine->options->memory_budget / 4, HELD_DIFFERENCES);
    for (size_t first = 0, end = 0; first + 1 < fetch->runs.count; first = end) {
        for (uint64_t held = 0; end + 1 < fetch->runs.count && held < room; end++)
            for (size_t i = starts[end]; i < starts[end + 1]; i++)
                held += differences_size(&reads[i]);
        fetch->first_run = first;
        differences_free(&fetch->differences);
        TRY(differences_fetch(&fetch->differences, fetch->checkpoint, reads + starts[first],
                              starts[end] - starts[first], call));
        TRY(workers_each_within(engine->network, fetch_width, end - first, fetch_run, fetch, call));
    }
    return S3CKPT_OK;
}

s3ckpt_status fetch_stored(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, uint8_t *damaged,
                           struct fetch_progress *progress, const struct call *call)
{
    struct chunk_fetch fetch = {
        .checkpoint = checkpoint, .plan = plan, .damaged = damaged, .progress = progress};
    sort_items(plan->reads.items, plan->reads.count, sizeof *plan->reads.items, compare_reads);
    s3ckpt_status status =
        cut_runs(&fetch, fetch_width(&fetch)) ? fetch_runs(&fetch, call) : fail_memory(call->error);
    differences_free(&fetch.differences);
    free(fetch.runs.items);
    return checkpoint_explain(checkpoint, status, call);
}

s3ckpt_status fetch_chunks(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, uint8_t *damaged,
                           struct fetch_progress *progress, const struct call *call)
{
    return checkpoint->mirror && !damaged ? mirror_read(checkpoint, plan, call)
                                          : fetch_stored(checkpoint, plan, damaged, progress, call);
}

static s3ckpt_status prepare_devices(s3ckpt_checkpoint *checkpoint, const struct read_plan *plan,
                                     void *stream, const struct call *call)
{
    struct engine *engine = checkpoint->engine;
    size_t blocks, wanted = MIN(engine_peak_connections(engine, plan->bytes), plan->reads.count);
    TRY(pool_reserve(engine->pool, wanted, __builtin_ctzll(plan->devices), &blocks, &checkpoint->warnings,
                     call->error));
    for (uint64_t left = plan->devices; left; left &= left - 1)
        TRY(device_follow(engine->devices, __builtin_ctzll(left), stream, call->error));
    return S3CKPT_OK;
}

s3ckpt_status fetch_state(s3ckpt_checkpoint *checkpoint, struct read_plan *plan, void *stream,
                          const struct call *call)
{
    size_t kept = 0;
    for (size_t i = 0; i < plan->reads.count; i++)
        if (!plan->reads.items[i].for_others)
            plan->reads.items[kept++] = plan->reads.items[i];
    plan->reads.count = kept;
    if (plan->devices)
        TRY(prepare_devices(checkpoint, plan, stream, call));
    TRY(fetch_chunks(checkpoint, plan, NULL, &(struct fetch_progress){.total = raw_bytes(plan)}, call));
    for (size_t i = 0; i < plan->targets.count; i++) {
        const struct read_target *target = &plan->targets.items[i];
        if (target->wanted && target->item->scalar)
            memcpy((void *)(uintptr_t)target->item->view.address, &target->number, sizeof target->number);
    }
    checkpoint->bytes += plan->bytes;
    return S3CKPT_OK;
}
