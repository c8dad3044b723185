#include "save/shadows.h"

#include <string.h>
#include <sys/mman.h>

#include "base/random.h"
#include "codec/delta.h"
#include "save/plan.h"

/* A difference from a smaller chunk would save less than its record takes. */
enum { SMALLEST_CHUNK = 256 };
#define SMALLEST_MAPPING (64 * KIB)

static char *new_copy(size_t size)
{
    if (size < SMALLEST_MAPPING)
        return malloc(size);
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (bytes == MAP_FAILED)
        return NULL;
    /* Data loaders fork, and their workers must not inherit this. */
    madvise(bytes, size, MADV_DONTFORK);
    return bytes;
}

static void drop_copy(struct shadows *shadows, struct shadow *shadow)
{
    if (!shadow->bytes)
        return;
    if (shadow->size < SMALLEST_MAPPING)
        free(shadow->bytes);
    else
        munmap(shadow->bytes, shadow->size);
    shadow->bytes = NULL;
    atomic_fetch_add(&shadows->room, (int64_t)shadow->size);
}

void shadow_set(struct shadows *shadows, struct shadow *shadow, const void *raw, const struct digest *digest)
{
    int64_t size = (int64_t)shadow->size;
    if (!raw) {
        drop_copy(shadows, shadow);
        return;
    }
    if (shadow->bytes && digest_compare(&shadow->digest, digest) == 0)
        return;
    if (!shadow->bytes &&
        (atomic_fetch_sub(&shadows->room, size) < size || !(shadow->bytes = new_copy(shadow->size)))) {
        atomic_fetch_add(&shadows->room, size);
        return;
    }
    memcpy(shadow->bytes, raw, shadow->size);
    shadow->digest = *digest;
}

bool shadow_sample(struct shadow *shadow, const void *raw, size_t item_size)
{
    size_t spacing = shadow->size / item_size / SHADOW_SAMPLES, changed = 0;
    for (size_t i = 0; i < SHADOW_SAMPLES; i++) {
        uint32_t element = 0;
        memcpy(&element, (const char *)raw + (i * spacing + hash_mix(i) % spacing) * item_size, item_size);
        changed += shadow->sampled && element != shadow->sample[i];
        shadow->sample[i] = element;
    }
    shadow->sampled = true;
    return changed <= SHADOW_SAMPLES * 3 / 4;
}

static bool may_have_shadow(const struct slice *slice)
{
    return !slice->probe && slice->chunk.raw_size >= SMALLEST_CHUNK &&
           delta_suits(slice->source->item.form.dtype);
}

static uint64_t place_of(const struct slice *slice)
{
    const struct item *item = &slice->source->item;
    const struct box *piece = &slice->source->role.piece;
    uint64_t hash = hash_bytes(HASH_START, item->name, strlen(item->name));
    for (int d = 0; d < item->view.ndim; d++)
        hash = hash_mix(hash_mix(hash + (uint64_t)piece->offset[d]) + (uint64_t)piece->extent[d]);
    return hash_mix(hash + (uint64_t)slice->start);
}

static int compare_places(const void *left, const void *right)
{
    const struct shadow *a = left, *b = right;
    return a->place != b->place ? COMPARE(a->place, b->place) : COMPARE(a->size, b->size);
}

void shadows_assign(struct shadows *shadows, struct save_plan *plan, uint64_t budget)
{
    struct shadows fresh = {0};
    bool has_memory = array_reserve(&fresh.all, plan->slices.count);
    array_sort(&shadows->all, compare_places);
    FOR_EACH (struct slice, slice, plan->slices) {
        if (!has_memory || !may_have_shadow(slice))
            continue;
        struct shadow *shadow = slice->shadow = &fresh.all.items[fresh.all.count++];
        *shadow = (struct shadow){.place = place_of(slice), .size = slice->chunk.raw_size};
        struct shadow *old = array_find(&shadows->all, shadow, compare_places);
        if (!old || (old->bytes && old->size > budget))
            continue;
        *shadow = *old;
        budget -= old->bytes ? old->size : 0;
        old->bytes = NULL;
    }
    shadows_free(shadows);
    shadows->all = fresh.all;
    atomic_store(&shadows->room, (int64_t)MIN(budget, INT64_MAX / 2));
}

void shadows_free(struct shadows *shadows)
{
    FOR_EACH (struct shadow, shadow, shadows->all)
        drop_copy(shadows, shadow);
    free(shadows->all.items);
}
