#include "restore/packets.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "codec/crc32c.h"
#include "restore/fetch.h"

enum { IDENTITY_WORDS = 9 };

struct identity {
    uint64_t words[IDENTITY_WORDS];
};

static struct identity identity_of(const struct read *read)
{
    const struct chunk *c = &read->chunk;
    struct identity identity = {{read->writer, (uint64_t)c->base << 32 | c->object, c->offset, c->stored_size,
                                 c->raw_size, c->crc32c, c->codec}};
    /* Chunks that were once alike may have got different differences since. */
    memcpy(&identity.words[IDENTITY_WORDS - 2], c->digest.bytes, sizeof c->digest.bytes);
    return identity;
}

static int compare_chunks(const void *left, const void *right)
{
    struct identity a = identity_of(&((const struct packet_read *)left)->read);
    struct identity b = identity_of(&((const struct packet_read *)right)->read);
    for (int i = 0; i < IDENTITY_WORDS; i++)
        if (a.words[i] != b.words[i])
            return COMPARE(a.words[i], b.words[i]);
    return 0;
}

enum sharing read_sharing(const struct read_plan *plan, const struct read *read)
{
    const struct origin *origin = &plan->origins.items[read->origin];
    if (origin->target->rank >= 0 || read->chunk.codec == CODEC_ZEROS)
        return NOT_SHARED;
    return origin->sliced                       ? SHARED_BY_SLICES
           : origin->target->item->replicas > 1 ? SHARED_BY_REPLICAS
                                                : NOT_SHARED;
}

bool packets_pack(struct packets *packets, const struct read_plan *plan, enum sharing sharing,
                  size_t capacity)
{
    *packets = (struct packets){.fingerprint = HASH_START};
    FOR_EACH (const struct read, read, plan->reads)
        if (read_sharing(plan, read) == sharing &&
            !array_push(&packets->reads, (struct packet_read){.read = *read}))
            return false;
    array_sort(&packets->reads, compare_chunks);

    size_t used = 0;
    for (size_t i = 0; i < packets->reads.count; i++) {
        struct packet_read *next = &packets->reads.items[i];
        next->repeat = i > 0 && compare_chunks(next - 1, next) == 0;
        if (next->repeat) {
            next->at = next[-1].at;
            continue;
        }
        if (next->read.chunk.raw_size > capacity - used) {
            if (!array_push(&packets->ends, i))
                return false;
            used = 0;
        }
        next->at = used;
        used += next->read.chunk.raw_size;
        packets->largest = MAX(packets->largest, used);
        struct identity identity = identity_of(&next->read);
        packets->fingerprint = hash_mix(hash_bytes(packets->fingerprint, &identity, sizeof identity) + used);
    }
    return !packets->reads.count || array_push(&packets->ends, packets->reads.count);
}

void packets_free(struct packets *packets)
{
    free(packets->reads.items);
    free(packets->ends.items);
    *packets = (struct packets){0};
}

static size_t start_of(const struct packets *packets, size_t number)
{
    return number ? packets->ends.items[number - 1] : 0;
}

/* Adds a read that puts the chunk's raw bytes at `to`. The plan's arrays must have room. */
static void redirect(struct read_plan *plan, struct read read, const char *name, const char *to)
{
    struct box bytes = {.extent = {read.chunk.raw_size}};
    size_t i = plan->reads.count;
    read.origin = (uint32_t)i;
    read.start = 0;
    plan->targets.items[i] = (struct read_target){
        .view = {.address = (uintptr_t)to, .ndim = 1, .item_size = 1, .box = bytes, .strides = {1}},
        .device = DEVICE_HOST};
    plan->origins.items[i] = (struct origin){.target = &plan->targets.items[i], .name = name, .piece = bytes};
    plan->reads.items[i] = read;
    plan->reads.count = plan->origins.count = plan->targets.count = i + 1;
}

s3ckpt_status packets_fetch(const struct packets *packets, s3ckpt_checkpoint *checkpoint,
                            const struct read_plan *plan, size_t first, size_t count, char *const *blocks,
                            const struct call *call)
{
    size_t most = start_of(packets, first + count) - start_of(packets, first);
    SCOPED(read_plan_free) struct read_plan own = {0};
    bool room = array_reserve(&own.targets, most) && array_reserve(&own.origins, most) &&
                array_reserve(&own.reads, most);
    for (size_t p = 0; room && p < count; p++)
        for (size_t i = start_of(packets, first + p); i < packets->ends.items[first + p]; i++) {
            const struct packet_read *next = &packets->reads.items[i];
            if (!next->repeat)
                redirect(&own, next->read, plan->origins.items[next->read.origin].name, blocks[p] + next->at);
        }
    return room ? fetch_chunks(checkpoint, &own, NULL, NULL, call) : fail_memory(call->error);
}

s3ckpt_status packet_place(const struct packets *packets, const struct read_plan *plan, size_t number,
                           const char *bytes, struct staging *staging, uint64_t *placed, s3ckpt_error *error)
{
    *placed = 0;
    for (size_t i = start_of(packets, number); i < packets->ends.items[number]; i++) {
        const struct packet_read *next = &packets->reads.items[i];
        const struct origin *origin = &plan->origins.items[next->read.origin];
        const struct chunk *chunk = &next->read.chunk;
        /*
         * The sender found the chunk sound, so the checkpoint is not damaged, and falling back would be
         * wrong.
         */
        if (!next->repeat && crc32c(0, bytes + next->at, chunk->raw_size) != chunk->crc32c)
            return fail(error, S3CKPT_DEVICE,
                        "a chunk of \"%s\" changed on its way from another rank. Check the broadcast.",
                        origin->name);
        TRY(staging_place(staging, origin, &next->read, bytes + next->at, error));
        *placed += chunk->raw_size;
    }
    return S3CKPT_OK;
}
