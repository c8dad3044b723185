#include "restore/mirror.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/random.h"
#include "codec/crc32c.h"
#include "restore/differences.h"
#include "restore/fetch.h"
#include "restore/staging.h"

enum { CHUNK_ALIGNMENT = 64, READS_PER_TASK = 8 };

/* A slab holds the chunks that one update added. It goes with the last of them. */
struct slab {
    char *memory;
    size_t size, users;
};

/* This and the entry's name say which chunk a slot holds, in any checkpoint. */
struct place {
    struct box piece;
    int64_t start, size, rank;
};

/* A want is a slot that an update must look at, with a read that names its chunk. */
struct want {
    size_t slot;
    struct read read;
};

struct update {
    s3ckpt_checkpoint *checkpoint;
    struct mirror *mirror;
    const struct read_plan *plan;
    size_t *slot_of_read;
    ARRAY(struct want) wants;
    struct differences differences;
    size_t first; /* The work at hand begins at this want. */
};

static void slot_release(struct mirror_slot *slot)
{
    if (slot->slab && !--slot->slab->users) {
        munmap(slot->slab->memory, slot->slab->size);
        free(slot->slab);
    }
    *slot = (struct mirror_slot){0};
}

void mirror_free(struct mirror *mirror)
{
    FOR_EACH (struct mirror_slot, slot, mirror->slots)
        slot_release(slot);
    free(mirror->slots.items);
    table_free(&mirror->places);
    free(mirror->folder);
}

static s3ckpt_status map_memory(const char *folder, size_t size, char **memory, s3ckpt_error *error)
{
    if (!folder) {
        *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (*memory == MAP_FAILED)
            return fail(
                error, S3CKPT_NO_MEMORY,
                "a follower has no memory for a further %zu bytes of its copy; give it a mirror folder",
                size);
        madvise(*memory, size, MADV_HUGEPAGE);
        return S3CKPT_OK;
    }
    char path[PATH_MAX];
    int file = -1, number = ENAMETOOLONG;
    if (text_print(path, sizeof path, "%s/.s3ckpt-mirror-%016jx", folder, (uintmax_t)random_u64()))
        number = (file = descriptor_open(AT_FDCWD, path, O_RDWR | O_CREAT | O_EXCL, 0600)) < 0 ? errno : 0;
    if (file >= 0) {
        unlink(path);
        /* Without its space, a store to the mapping would raise SIGBUS on a full disk. */
        number = posix_fallocate(file, 0, (off_t)size);
        if (!number &&
            (*memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) == MAP_FAILED)
            number = errno;
        close(file);
    }
    return number
               ? fail_system(error, number, "cannot keep a follower's copy of %zu bytes in %s", size, folder)
               : S3CKPT_OK;
}

static size_t room_for(const struct want *want)
{
    return ((size_t)want->read.chunk.raw_size + CHUNK_ALIGNMENT - 1) / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
}

static struct mirror_slot *slot_of(const struct update *update, const struct want *want)
{
    return &update->mirror->slots.items[want->slot];
}

static s3ckpt_status give_memory(struct update *update, s3ckpt_error *error)
{
    struct slab made = {0};
    FOR_EACH (const struct want, want, update->wants)
        made.size += slot_of(update, want)->slab ? 0 : room_for(want);
    if (!made.size)
        return S3CKPT_OK;
    TRY(map_memory(update->mirror->folder, made.size, &made.memory, error));
    madvise(made.memory, made.size, MADV_DONTFORK);
    struct slab *slab = malloc(sizeof *slab);
    if (!slab) {
        munmap(made.memory, made.size);
        return fail_memory(error);
    }
    *slab = made;
    FOR_EACH (const struct want, want, update->wants) {
        if (slot_of(update, want)->slab)
            continue;
        *slot_of(update, want) = (struct mirror_slot){.slab = slab, .raw = made.memory};
        made.memory += room_for(want);
        slab->users++;
    }
    return S3CKPT_OK; // NOLINT(clang-analyzer-unix.Malloc): a slab with a size has users
}

static bool find_slot(struct mirror *mirror, const struct origin *origin, const struct read *read,
                      struct buffer *key, size_t *number)
{
    struct place place = {.start = read->start, .size = read->chunk.raw_size, .rank = origin->target->rank};
    for (int d = 0; d < origin->target->view.ndim; d++) {
        place.piece.offset[d] = origin->piece.offset[d];
        place.piece.extent[d] = origin->piece.extent[d];
    }
    buffer_truncate(key, 0);
    buffer_append(key, &place, sizeof place);
    buffer_append(key, origin->name, strlen(origin->name));
    return !key->failed && array_reserve(&mirror->slots, 1) &&
           table_intern(&mirror->places, key->data, key->size, number) &&
           (*number < mirror->slots.count || array_push(&mirror->slots, (struct mirror_slot){0}));
}

static int compare_wants(const void *a, const void *b)
{
    return COMPARE(((const struct want *)a)->slot, ((const struct want *)b)->slot);
}

/* Lists each slot once, though several targets may want its chunk. */
static s3ckpt_status list_wants(struct update *update, s3ckpt_error *error)
{
    const struct read_plan *plan = update->plan;
    SCOPED(buffer_free) struct buffer key = {0};
    for (size_t i = 0; i < plan->reads.count; i++) {
        struct want want = {.read = plan->reads.items[i]};
        if (want.read.for_others)
            continue;
        if (!find_slot(update->mirror, &plan->origins.items[want.read.origin], &want.read, &key,
                       &want.slot) ||
            (slot_of(update, &want)->round != update->mirror->round && !array_push(&update->wants, want)))
            return fail_memory(error);
        update->slot_of_read[i] = want.slot;
    }
    array_sort(&update->wants, compare_wants);
    size_t kept = 0;
    FOR_EACH (const struct want, want, update->wants)
        if (!kept || update->wants.items[kept - 1].slot != want->slot)
            update->wants.items[kept++] = *want;
    update->wants.count = kept;
    return S3CKPT_OK;
}

/* Only an incremental checkpoint has digests. */
static bool has_digest(const struct chunk *chunk)
{
    return digest_compare(&chunk->digest, &(struct digest){0}) != 0;
}

static bool is_same(const struct mirror_slot *slot, const struct chunk *chunk)
{
    return slot->round && has_digest(chunk) && digest_compare(&slot->digest, &chunk->digest) == 0;
}

/* Returns the read with only the differences that lead on from the slot's bytes. There may be none. */
static struct read onward(const struct mirror_slot *slot, struct read read)
{
    struct wire rest = read.chunk.differences, from = rest;
    read.chunk.differences = (struct wire){0};
    for (struct layer layer;
         slot->round && !is_same(slot, &read.chunk) && index_next_difference(&rest, &layer); from = rest)
        if (layer.crc32c_before == slot->crc32c)
            read.chunk.differences = from;
    return read;
}

static void hold(struct mirror_slot *slot, uint64_t round, uint32_t crc, struct digest digest)
{
    slot->round = round;
    slot->crc32c = crc;
    slot->digest = digest;
}

/* A slot whose bytes do not come out right is left undefined, and is then read whole. */
static s3ckpt_status advance(void *user, size_t index, const struct call *call)
{
    const struct update *update = user;
    const struct want *want = &update->wants.items[update->first + index];
    const struct chunk *chunk = &want->read.chunk;
    struct mirror_slot *slot = slot_of(update, want);
    struct read read = onward(slot, want->read);
    bool good = is_same(slot, chunk) && crc32c_uncached(slot->raw, chunk->raw_size) == chunk->crc32c;
    if (wire_more(&read.chunk.differences)) {
        struct scratches *scratches = &update->checkpoint->engine->scratches;
        struct scratch *scratch = scratch_take(scratches);
        if (!scratch)
            return fail_memory(call->error);
        struct digest digest;
        good =
            !differences_apply(&update->differences, scratch->coder, &read, slot->raw, slot->crc32c, NULL) &&
            chunk_digest(slot->raw, chunk->raw_size, &digest) && !digest_compare(&digest, &chunk->digest);
        scratch_give(scratches, scratch);
    }
    hold(slot, good ? update->mirror->round : 0, chunk->crc32c, chunk->digest);
    return S3CKPT_OK;
}

static s3ckpt_status advance_all(struct update *update, const struct call *call)
{
    const struct engine *engine = update->checkpoint->engine;
    SCOPED(array_free) ARRAY(struct read) reads = {0};
    for (update->first = 0; update->first < update->wants.count; update->first += reads.count) {
        reads.count = 0;
        for (uint64_t held = 0; held < engine->options->memory_budget / 4 &&
                                update->first + reads.count < update->wants.count;) {
            const struct want *want = &update->wants.items[update->first + reads.count];
            struct read read = onward(slot_of(update, want), want->read);
            held += differences_size(&read);
            if (!array_push(&reads, read))
                return fail_memory(call->error);
        }
        differences_free(&update->differences);
        TRY(differences_fetch(&update->differences, update->checkpoint, reads.items, reads.count, call));
        TRY(workers_each(engine->compute, reads.count, advance, update, call));
    }
    return S3CKPT_OK;
}

static s3ckpt_status note_fetched(void *user, size_t index, const struct call *call)
{
    const struct update *update = user;
    const struct want *want = &update->wants.items[index];
    const struct chunk *chunk = &want->read.chunk;
    struct mirror_slot *slot = slot_of(update, want);
    struct digest digest = chunk->digest;
    if (slot->round)
        return S3CKPT_OK;
    if (!has_digest(chunk) && !chunk_digest(slot->raw, chunk->raw_size, &digest))
        return fail_memory(call->error);
    hold(slot, update->mirror->round, chunk->crc32c, digest);
    return S3CKPT_OK;
}

/* Fills the undefined slots, through a plan in which each is a target of plain bytes. */
static s3ckpt_status fetch_whole(struct update *update, const struct call *call)
{
    SCOPED(read_plan_free) struct read_plan own = {0};
    size_t count = 0;
    FOR_EACH (const struct want, want, update->wants)
        count += !slot_of(update, want)->round;
    if (!count)
        return S3CKPT_OK;
    if (!array_reserve(&own.targets, count) || !array_reserve(&own.origins, count) ||
        !array_reserve(&own.reads, count))
        return fail_memory(call->error);
    FOR_EACH (const struct want, want, update->wants) {
        if (slot_of(update, want)->round)
            continue;
        size_t i = own.reads.count++;
        struct box bytes = {.extent = {want->read.chunk.raw_size}};
        own.targets.items[i] = (struct read_target){.view = {.address = (uintptr_t)slot_of(update, want)->raw,
                                                             .ndim = 1,
                                                             .item_size = 1,
                                                             .box = bytes,
                                                             .strides = {1}},
                                                    .device = DEVICE_HOST};
        own.origins.items[i] = (struct origin){
            &own.targets.items[i], update->plan->origins.items[want->read.origin].name, bytes, false};
        own.reads.items[i] =
            (struct read){.writer = want->read.writer, .origin = (uint32_t)i, .chunk = want->read.chunk};
    }
    TRY(fetch_stored(update->checkpoint, &own, NULL, NULL, call));
    return workers_each(update->checkpoint->engine->compute, update->wants.count, note_fetched, update, call);
}

static s3ckpt_status run_update(struct update *update, const struct call *call)
{
    if (!(update->slot_of_read = allocate(update->plan->reads.count, sizeof *update->slot_of_read)))
        return fail_memory(call->error);
    TRY(list_wants(update, call->error));
    TRY(give_memory(update, call->error));
    TRY(checkpoint_explain(update->checkpoint, advance_all(update, call), call));
    differences_free(&update->differences);
    return fetch_whole(update, call);
}

static void update_free(struct update *update)
{
    differences_free(&update->differences);
    free(update->wants.items);
    free(update->slot_of_read);
}

s3ckpt_status mirror_update(s3ckpt_checkpoint *checkpoint, const struct read_plan *plan,
                            const struct call *call)
{
    SCOPED(update_free)
    struct update update = {.checkpoint = checkpoint, .mirror = checkpoint->mirror, .plan = plan};
    return run_update(&update, call);
}

static s3ckpt_status place_read(const struct update *update, size_t number, struct staging *staging,
                                const struct call *call)
{
    const struct read *read = &update->plan->reads.items[number];
    if (read->for_others)
        return S3CKPT_OK;
    const struct origin *origin = &update->plan->origins.items[read->origin];
    const struct mirror_slot *slot = &update->mirror->slots.items[update->slot_of_read[number]];
    if (slot->crc32c != read->chunk.crc32c)
        return checkpoint_bad_index(update->checkpoint, read->writer, origin->name, call->error);
    char *raw = slot->raw;
    if (origin->target->device != DEVICE_HOST) {
        TRY(staging_room(staging, read->chunk.raw_size, &raw, call));
        memcpy(raw, slot->raw, read->chunk.raw_size);
    }
    return staging_place(staging, origin, read, raw, call->error);
}

static s3ckpt_status place_reads(void *user, size_t task, const struct call *call)
{
    const struct update *update = user;
    struct staging staging = {.engine = update->checkpoint->engine, .uncached = true};
    s3ckpt_status status = S3CKPT_OK;
    size_t end = MIN((task + 1) * READS_PER_TASK, update->plan->reads.count);
    for (size_t i = task * READS_PER_TASK; !status && i < end; i++)
        status = place_read(update, i, &staging, call);
    s3ckpt_status ended = staging_end(&staging, status ? NULL : call->error);
    return status ? status : ended;
}

s3ckpt_status mirror_read(s3ckpt_checkpoint *checkpoint, const struct read_plan *plan,
                          const struct call *call)
{
    SCOPED(update_free)
    struct update update = {.checkpoint = checkpoint, .mirror = checkpoint->mirror, .plan = plan};
    TRY(run_update(&update, call));
    size_t tasks = (plan->reads.count + READS_PER_TASK - 1) / READS_PER_TASK;
    return workers_each(checkpoint->engine->compute, tasks, place_reads, &update, call);
}

s3ckpt_status mirror_changes(const struct mirror *mirror, struct table *names, s3ckpt_error *error)
{
    for (size_t i = 0; i < mirror->slots.count; i++) {
        const struct mirror_slot *slot = &mirror->slots.items[i];
        if (slot->round == mirror->round && digest_compare(&slot->digest, &slot->settled) != 0)
            TRY(table_add(names, mirror->places.keys.items[i].data + sizeof(struct place), error));
    }
    return S3CKPT_OK;
}

void mirror_settle(struct mirror *mirror)
{
    size_t held = 0;
    FOR_EACH (struct mirror_slot, slot, mirror->slots) {
        if (slot->round != mirror->round)
            slot_release(slot);
        slot->settled = slot->digest;
        held += slot->round != 0;
    }
    /* A table cannot forget, so it is made anew once half of it is unused. That can wait if memory is short.
     */
    struct table places = {0};
    bool renewing = held < mirror->slots.count / 2;
    for (size_t i = 0, number; renewing && i < mirror->slots.count; i++) {
        const struct table_key *key = &mirror->places.keys.items[i];
        renewing = !mirror->slots.items[i].round || table_intern(&places, key->data, key->size, &number);
    }
    if (!renewing) {
        table_free(&places);
        return;
    }
    held = 0;
    FOR_EACH (const struct mirror_slot, slot, mirror->slots)
        if (slot->round)
            mirror->slots.items[held++] = *slot;
    mirror->slots.count = held;
    table_free(&mirror->places);
    mirror->places = places;
}
