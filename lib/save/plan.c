#include "save/plan.h"

#include <stdlib.h>
#include <string.h>

#define SCAN_BYTES (4 * MIB)
/* A GPU copies at its full rate only between addresses that are multiples of this. */
enum { DEVICE_ALIGNMENT = 256 };

static s3ckpt_status make_source(struct source *source, const struct item *given, const struct engine *engine,
                                 s3ckpt_error *error)
{
    struct item *item = &source->item;
    *source = (struct source){.item = *given, .device = DEVICE_HOST};
    item->name = strdup(given->name);
    if (!item->name)
        return fail_memory(error);
    if (item->view.io.struct_size && !item->view.io.read)
        return fail(error, S3CKPT_INVALID, "\"%s\" has no read callback", item->name);
    if (item->flags & S3CKPT_FROM_RANK)
        return fail(error, S3CKPT_INVALID, "\"%s\" has S3CKPT_FROM_RANK, which is for restoring", item->name);
    TRY(item_locate(item, engine->devices, &source->device, error));
    if (item->scalar) {
        size_t length = scalar_write(item, source->text);
        if (!length)
            return fail_memory(error);
        scalar_redirect(&item->form, &item->view, source->text, length);
    }
    if (source->device != DEVICE_HOST)
        source->phase = item->flags & S3CKPT_CAPTURE_NOW ? PHASE_DEVICE_NOW : PHASE_DEVICE;
    else
        source->phase = item->view.io.struct_size ? PHASE_CALLBACKS : PHASE_HOST;
    source->role = role_choose(item, source->device != DEVICE_HOST, engine->options);
    return S3CKPT_OK;
}

static int compare_items(const void *left, const void *right)
{
    const struct item *a = *(const struct item *const *)left, *b = *(const struct item *const *)right;
    int order = strcmp(a->name, b->name);
    return order ? order : COMPARE(a, b);
}

static s3ckpt_status check_namesakes(const struct item *a, const struct item *b, s3ckpt_error *error)
{
    if (strcmp(a->name, b->name) != 0)
        return S3CKPT_OK;
    if (a->form.kind != S3CKPT_KIND_TENSOR || b->form.kind != S3CKPT_KIND_TENSOR ||
        ((a->flags ^ b->flags) & S3CKPT_PER_RANK))
        return fail(error, S3CKPT_INVALID, "\"%s\" is added twice; only boxes of one tensor may share a name",
                    a->name);
    if (!form_equal(&a->form, &b->form))
        return fail(error, S3CKPT_INVALID, "\"%s\" is added both as %s and as %s", a->name,
                    form_label(&a->form).text, form_label(&b->form).text);
    return S3CKPT_OK;
}

static s3ckpt_status make_sources(struct save_plan *plan, const s3ckpt_state *state,
                                  const struct engine *engine, s3ckpt_error *error)
{
    size_t count = state->items.count;
    SCOPED(array_free) const struct item **sorted = allocate(count, sizeof(struct item *));
    if (!sorted || !array_reserve(&plan->sources, count))
        return fail_memory(error);
    for (size_t i = 0; i < count; i++)
        sorted[i] = &state->items.items[i];
    sort_items(sorted, count, sizeof(struct item *), compare_items);
    for (size_t i = 0; i < count; i++) {
        if (i)
            TRY(check_namesakes(sorted[i - 1], sorted[i], error));
        TRY(make_source(&plan->sources.items[plan->sources.count++], sorted[i], engine, error));
    }
    return S3CKPT_OK;
}

static bool are_tied(const struct item *a, const struct item *b)
{
    size_t strides = (size_t)a->view.ndim * sizeof *a->view.strides;
    return a->view.address == b->view.address && form_equal(&a->form, &b->form) &&
           box_equal(a->view.ndim, &a->view.box, &b->view.box) &&
           memcmp(a->view.strides, b->view.strides, strides) == 0 && a->flags == b->flags &&
           a->large == b->large && a->replica == b->replica && a->replicas == b->replicas;
}

static int compare_addresses(const void *left, const void *right)
{
    const struct source *a = *(const struct source *const *)left, *b = *(const struct source *const *)right;
    int order = COMPARE(a->item.view.address, b->item.view.address);
    return order ? order : COMPARE(a, b);
}

/* Ties each source to the first by name that is the same memory, so every replica chooses the same one. */
static s3ckpt_status tie_sources(struct save_plan *plan, s3ckpt_error *error)
{
    struct source **tied = calloc(plan->sources.count + 1, sizeof(struct source *));
    if (!tied)
        return fail_memory(error);
    size_t count = 0;
    for (size_t i = 0; i < plan->sources.count; i++) {
        const struct item *item = &plan->sources.items[i].item;
        if ((item->flags & S3CKPT_TIED) && item->form.kind == S3CKPT_KIND_TENSOR && !item->empty &&
            !item->view.io.struct_size)
            tied[count++] = &plan->sources.items[i];
    }
    sort_items(tied, count, sizeof(struct source *), compare_addresses);
    for (size_t first = 0, i = 0; i < count; i++) {
        if (tied[i]->item.view.address != tied[first]->item.view.address)
            first = i;
        for (size_t j = first; j < i && !tied[i]->tied_to; j++)
            if (are_tied(&tied[j]->item, &tied[i]->item))
                tied[i]->tied_to = tied[j];
    }
    free(tied);
    return S3CKPT_OK;
}

/* The functions below that return a bool return false if memory runs out. */

/*
 * Returns the last batch if it suits the source and has room for `size` bytes, and otherwise a new one, or
 * NULL.
 */
static struct batch_plan *batch_with_room(struct save_plan *plan, const struct source *source, size_t size,
                                          size_t block_size)
{
    struct batch_plan *last = plan->batches.count ? &plan->batches.items[plan->batches.count - 1] : NULL;
    /* Otherwise one tensor of a few bytes, such as a fused optimizer's step, would misalign all after it. */
    if (last && last->device != DEVICE_HOST && source->item.large)
        last->size += -last->size % DEVICE_ALIGNMENT;
    bool suits = last && last->phase == source->phase && last->device == source->device &&
                 block_size - last->size >= size;
    if (!suits && !array_push(&plan->batches,
                              (struct batch_plan){plan->slices.count, 0, 0, source->device, source->phase}))
        return NULL;
    return &plan->batches.items[plan->batches.count - 1];
}

static bool add_slice(struct save_plan *plan, struct batch_plan *batch, struct slice slice, size_t size)
{
    slice.block_offset = batch->size;
    slice.chunk.raw_size = (uint32_t)size;
    batch->slice_count++;
    batch->size += size;
    return array_push(&plan->slices, slice);
}

static bool pack_probe(struct save_plan *plan, const struct source *source, size_t block_size)
{
    const struct probe *probe = &source->role.probe;
    size_t size = (size_t)(probe->count * probe->length) * source->item.view.item_size;
    struct batch_plan *batch = batch_with_room(plan, source, size, block_size);
    return batch && add_slice(plan, batch, (struct slice){.source = source, .probe = true}, size);
}

/*
 * Cuts the source's piece into chunks, so that each staging block is filled. An incremental save leaves room
 * unused instead, since its chunks must not move when another entry changes its size.
 */
static bool pack_chunks(struct save_plan *plan, const struct source *source, size_t block_size)
{
    size_t item_size = source->item.view.item_size;
    uint64_t bytes = (uint64_t)box_elements(source->item.view.ndim, &source->role.piece) * item_size;
    for (uint64_t done = 0, size; done < bytes; done += size) {
        size_t least =
            plan->features & FEATURE_BIT(FEATURE_INCREMENTAL) ? MIN(bytes - done, CHUNK_MAX) : item_size;
        struct batch_plan *batch = batch_with_room(plan, source, least, block_size);
        if (!batch)
            return false;
        size = MIN(MIN(bytes - done, CHUNK_MAX), (block_size - batch->size) / item_size * item_size);
        if (!add_slice(plan, batch, (struct slice){.source = source, .start = (int64_t)(done / item_size)},
                       size))
            return false;
    }
    plan->bytes += bytes;
    return true;
}

static bool add_scans(struct save_plan *plan, const struct source *source)
{
    const struct view *view = &source->item.view;
    uint64_t bytes = (uint64_t)box_elements(view->ndim, &view->box) * view->item_size;
    for (uint64_t done = 0; done < bytes; done += SCAN_BYTES)
        if (!array_push(&plan->scans, (struct scan){.source = source,
                                                    .start = (int64_t)(done / view->item_size),
                                                    .size = MIN(bytes - done, SCAN_BYTES),
                                                    .before_batch = plan->batches.count}))
            return false;
    return true;
}

static bool pack_source(struct save_plan *plan, struct source *source, size_t block_size)
{
    const struct save_role *role = &source->role;
    if (role->probe.count && !pack_probe(plan, source, block_size))
        return false;
    source->first_chunk = plan->slices.count;
    source->first_scan = plan->scans.count;
    if ((role->storing && !pack_chunks(plan, source, block_size)) ||
        (role->digesting == DIGESTS_SCAN && !add_scans(plan, source)))
        return false;
    source->chunk_count = plan->slices.count - source->first_chunk;
    source->scan_count = plan->scans.count - source->first_scan;
    return true;
}

/* Small values come first in the stream, where a restore finds them before it has read the index. */
static bool goes_first(const struct source *source)
{
    const struct form *form = &source->item.form;
    return source->phase == PHASE_HOST && form->kind != S3CKPT_KIND_TENSOR && form_bytes(form) <= 256 * KIB;
}

static bool pack_phase(struct save_plan *plan, bool first, enum phase phase, int device, size_t block_size)
{
    FOR_EACH (struct source, source, plan->sources)
        if (goes_first(source) == first && source->phase == phase && source->device == device &&
            !source->tied_to && !pack_source(plan, source, block_size))
            return false;
    return true;
}

s3ckpt_status save_plan_make(struct save_plan *plan, const s3ckpt_state *state, const struct engine *engine,
                             int spare_device, bool incremental, s3ckpt_error *error)
{
    *plan = (struct save_plan){0};
    TRY(state_check(state, error));
    plan->features = state->features & ~FEATURE_BIT(FEATURE_INCREMENTAL);
    plan->features |= incremental ? FEATURE_BIT(FEATURE_INCREMENTAL) : 0;
    TRY(make_sources(plan, state, engine, error));
    TRY(tie_sources(plan, error));
    FOR_EACH (struct source, source, plan->sources) {
        if (spare_device != DEVICE_HOST && source->device == spare_device)
            source->phase = PHASE_SPARE;
        uint64_t bit = source->device == DEVICE_HOST ? 0 : UINT64_C(1) << source->device;
        plan->devices |= bit;
        plan->early_devices |= source->phase == PHASE_DEVICE_NOW ? bit : 0;
    }
    if (!pack_phase(plan, true, PHASE_HOST, DEVICE_HOST, pool_block_size(engine->pool)))
        return fail_memory(error);
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++) {
        for (int device = DEVICE_HOST; device < DEVICE_LIMIT; device++)
            if ((device == DEVICE_HOST || (plan->devices >> device & 1)) &&
                !pack_phase(plan, false, phase, device, pool_block_size(engine->pool)))
                return fail_memory(error);
        if (phase == PHASE_HOST)
            plan->early_batches = plan->batches.count;
    }
    return S3CKPT_OK;
}

void save_plan_free(struct save_plan *plan)
{
    for (size_t i = 0; i < plan->sources.count; i++)
        free(plan->sources.items[i].item.name);
    free(plan->sources.items);
    free(plan->slices.items);
    free(plan->batches.items);
    free(plan->scans.items);
    *plan = (struct save_plan){0};
}
