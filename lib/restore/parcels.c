#include "restore/parcels.h"

#include <stdlib.h>

#include "base/random.h"
#include "codec/crc32c.h"
#include "restore/fetch.h"

enum { IDENTITY_WORDS = 7 };

struct identity {
    uint64_t words[IDENTITY_WORDS];
};

static struct identity identity_of(const struct read *read)
{
    const struct chunk *c = &read->chunk;
    return (struct identity){
        {read->writer, c->object, c->offset, c->stored_size, c->raw_size, c->crc32c, c->codec}};
}

static int compare_chunks(const void *left, const void *right)
{
    struct identity a = identity_of(&((const struct parcel_read *)left)->read);
    struct identity b = identity_of(&((const struct parcel_read *)right)->read);
    for (int i = 0; i < IDENTITY_WORDS; i++)
        if (a.words[i] != b.words[i])
            return COMPARE(a.words[i], b.words[i]);
    return 0;
}

bool read_is_replicated(const struct read_plan *plan, const struct read *read)
{
    const struct target *target = plan->origins.items[read->origin].target;
    return target->item->replicas > 1 && target->rank < 0 && read->chunk.codec != CODEC_ZEROS;
}

bool parcels_pack(struct parcels *parcels, const struct read_plan *plan, size_t capacity)
{
    *parcels = (struct parcels){.fingerprint = HASH_START};
    for (size_t i = 0; i < plan->reads.count; i++)
        if (read_is_replicated(plan, &plan->reads.items[i]) &&
            !array_push(&parcels->reads, (struct parcel_read){.read = plan->reads.items[i]}))
            return false;
    sort_items(parcels->reads.items, parcels->reads.count, sizeof *parcels->reads.items, compare_chunks);

    size_t used = 0;
    for (size_t i = 0; i < parcels->reads.count; i++) {
        struct parcel_read *next = &parcels->reads.items[i];
        next->repeat = i > 0 && compare_chunks(next - 1, next) == 0;
        if (next->repeat) {
            next->at = next[-1].at;
            continue;
        }
        if (next->read.chunk.raw_size > capacity - used) {
            if (!array_push(&parcels->ends, i))
                return false;
            used = 0;
        }
        next->at = used;
        used += next->read.chunk.raw_size;
        parcels->largest = MAX(parcels->largest, used);
        struct identity identity = identity_of(&next->read);
        parcels->fingerprint = hash_mix(hash_bytes(parcels->fingerprint, &identity, sizeof identity) + used);
    }
    return !parcels->reads.count || array_push(&parcels->ends, parcels->reads.count);
}

void parcels_free(struct parcels *parcels)
{
    free(parcels->reads.items);
    free(parcels->ends.items);
    *parcels = (struct parcels){0};
}

static size_t start_of(const struct parcels *parcels, size_t number)
{
    return number ? parcels->ends.items[number - 1] : 0;
}

/* Has the chunk read as plain bytes, to `to`. The plan has room. */
static void redirect(struct read_plan *plan, struct read read, const char *name, const char *to)
{
    struct box bytes = {.extent = {read.chunk.raw_size}};
    size_t i = plan->reads.count;
    read.origin = (uint32_t)i;
    read.start = 0;
    plan->targets.items[i] = (struct target){
        .view = {.address = (uintptr_t)to, .ndim = 1, .item_size = 1, .box = bytes, .strides = {1}},
        .device = DEVICE_HOST};
    plan->origins.items[i] = (struct origin){.target = &plan->targets.items[i], .name = name, .piece = bytes};
    plan->reads.items[i] = read;
    plan->reads.count = plan->origins.count = plan->targets.count = i + 1;
}

s3ckpt_status parcels_fetch(const struct parcels *parcels, s3ckpt_checkpoint *checkpoint,
                            const struct read_plan *plan, size_t first, size_t count, char *const *blocks,
                            const struct call *call)
{
    size_t most = start_of(parcels, first + count) - start_of(parcels, first);
    struct read_plan own = {0};
    bool room = array_reserve(&own.targets, most) && array_reserve(&own.origins, most) &&
                array_reserve(&own.reads, most);
    for (size_t p = 0; room && p < count; p++)
        for (size_t i = start_of(parcels, first + p); i < parcels->ends.items[first + p]; i++) {
            const struct parcel_read *next = &parcels->reads.items[i];
            if (!next->repeat)
                redirect(&own, next->read, plan->origins.items[next->read.origin].name, blocks[p] + next->at);
        }
    s3ckpt_status status = room ? fetch_chunks(checkpoint, &own, NULL, NULL, call) : fail_memory(call->error);
    read_plan_free(&own);
    return status;
}

s3ckpt_status parcel_place(const struct parcels *parcels, const struct read_plan *plan, size_t number,
                           const char *bytes, struct stage *stage, uint64_t *placed, s3ckpt_error *error)
{
    *placed = 0;
    for (size_t i = start_of(parcels, number); i < parcels->ends.items[number]; i++) {
        const struct parcel_read *next = &parcels->reads.items[i];
        const struct origin *origin = &plan->origins.items[next->read.origin];
        const struct chunk *chunk = &next->read.chunk;
        /* The sender found it sound, so this is no damage to fall back from. */
        if (!next->repeat && crc32c(0, bytes + next->at, chunk->raw_size) != chunk->crc32c)
            return fail(error, S3CKPT_DEVICE,
                        "a chunk of \"%s\" changed on its way from another rank. Check the broadcast.",
                        origin->name);
        TRY(stage_place(stage, origin, &next->read, bytes + next->at, error));
        *placed += chunk->raw_size;
    }
    return S3CKPT_OK;
}
