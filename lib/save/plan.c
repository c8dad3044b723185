#include "save/plan.h"

#include <stdlib.h>
#include <string.h>

#define SCAN_BYTES (4 * MIB)

static s3ckpt_status hold(struct holding *holding, const struct item *given, struct devices *devices,
                          const s3ckpt_options *options, s3ckpt_error *error)
{
    struct item *item = &holding->item;
    *holding = (struct holding){.item = *given, .device = DEVICE_HOST};
    item->name = strdup(given->name);
    if (!item->name)
        return fail_memory(error);
    if (item->view.io.struct_size && !item->view.io.read)
        return fail(error, S3CKPT_INVALID, "\"%s\" has no read callback", item->name);
    if (item->flags & S3CKPT_FROM_RANK)
        return fail(error, S3CKPT_INVALID, "\"%s\" has S3CKPT_FROM_RANK, which is for restoring", item->name);
    if (!item->empty)
        TRY(view_locate(&item->view, devices, &holding->device, error));
    if (item->scalar && holding->device != DEVICE_HOST)
        return fail(error, S3CKPT_INVALID, "\"%s\" is a number in GPU memory; add it as a tensor",
                    item->name);
    if (item->scalar) {
        size_t length = scalar_write(item, holding->text);
        if (!length)
            return fail_memory(error);
        scalar_redirect(&item->form, &item->view, holding->text, length);
    }
    if (holding->device != DEVICE_HOST)
        holding->phase = item->flags & S3CKPT_CAPTURE_NOW ? PHASE_DEVICE_NOW : PHASE_DEVICE;
    else
        holding->phase = item->view.io.struct_size ? PHASE_CALLBACKS : PHASE_HOST;
    holding->role = role_choose(item, holding->device != DEVICE_HOST, options);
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

static s3ckpt_status hold_all(struct save_plan *plan, const s3ckpt_state *state, struct devices *devices,
                              const s3ckpt_options *options, s3ckpt_error *error)
{
    size_t count = state->items.count;
    const struct item **sorted = calloc(count + 1, sizeof(struct item *));
    s3ckpt_status status = sorted && array_reserve(&plan->holdings, count) ? S3CKPT_OK : fail_memory(error);
    for (size_t i = 0; !status && i < count; i++)
        sorted[i] = &state->items.items[i];
    if (!status)
        sort_items(sorted, count, sizeof(struct item *), compare_items);
    for (size_t i = 0; !status && i < count; i++) {
        status = i ? check_namesakes(sorted[i - 1], sorted[i], error) : S3CKPT_OK;
        if (!status)
            status = hold(&plan->holdings.items[plan->holdings.count++], sorted[i], devices, options, error);
    }
    free(sorted);
    return status;
}

/* The functions that return bool do so to tell that memory sufficed. */

/* The last batch if it suits the holding and has room for `size` bytes, else a new one, or NULL. */
static struct batch_plan *batch_with_room(struct save_plan *plan, const struct holding *holding, size_t size,
                                          size_t block_size)
{
    const struct batch_plan *last =
        plan->batches.count ? &plan->batches.items[plan->batches.count - 1] : NULL;
    bool suits = last && last->phase == holding->phase && last->device == holding->device &&
                 block_size - last->size >= size;
    if (!suits && !array_push(&plan->batches,
                              (struct batch_plan){plan->slices.count, 0, 0, holding->device, holding->phase}))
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

static bool pack_probe(struct save_plan *plan, const struct holding *holding, size_t block_size)
{
    const struct probe *probe = &holding->role.probe;
    size_t size = (size_t)(probe->count * probe->length) * holding->item.view.item_size;
    struct batch_plan *batch = batch_with_room(plan, holding, size, block_size);
    return batch && add_slice(plan, batch, (struct slice){.holding = holding, .probe = true}, size);
}

/* Chunks are cut to fill each block. */
static bool pack_chunks(struct save_plan *plan, const struct holding *holding, size_t block_size)
{
    size_t item_size = holding->item.view.item_size;
    uint64_t bytes = (uint64_t)box_elements(holding->item.view.ndim, &holding->role.piece) * item_size;
    for (uint64_t done = 0, size; done < bytes; done += size) {
        struct batch_plan *batch = batch_with_room(plan, holding, item_size, block_size);
        if (!batch)
            return false;
        size = MIN(MIN(bytes - done, CHUNK_MAX), (block_size - batch->size) / item_size * item_size);
        if (!add_slice(plan, batch, (struct slice){.holding = holding, .start = (int64_t)(done / item_size)},
                       size))
            return false;
    }
    plan->bytes += bytes;
    return true;
}

static bool add_scans(struct save_plan *plan, const struct holding *holding)
{
    const struct view *view = &holding->item.view;
    uint64_t bytes = (uint64_t)box_elements(view->ndim, &view->box) * view->item_size;
    for (uint64_t done = 0; done < bytes; done += SCAN_BYTES)
        if (!array_push(&plan->scans, (struct scan){.holding = holding,
                                                    .start = (int64_t)(done / view->item_size),
                                                    .size = MIN(bytes - done, SCAN_BYTES),
                                                    .before_batch = plan->batches.count}))
            return false;
    return true;
}

static bool pack_holding(struct save_plan *plan, struct holding *holding, size_t block_size)
{
    const struct role *role = &holding->role;
    if (role->probe.count && !pack_probe(plan, holding, block_size))
        return false;
    holding->first_chunk = plan->slices.count;
    holding->first_scan = plan->scans.count;
    if ((role->storing && !pack_chunks(plan, holding, block_size)) ||
        (role->digesting == DIGESTS_SCAN && !add_scans(plan, holding)))
        return false;
    holding->chunk_count = plan->slices.count - holding->first_chunk;
    holding->scan_count = plan->scans.count - holding->first_scan;
    return true;
}

static bool pack_phase(struct save_plan *plan, enum phase phase, int device, size_t block_size)
{
    for (size_t i = 0; i < plan->holdings.count; i++) {
        struct holding *holding = &plan->holdings.items[i];
        if (holding->phase == phase && holding->device == device && !pack_holding(plan, holding, block_size))
            return false;
    }
    return true;
}

s3ckpt_status save_plan_make(struct save_plan *plan, const s3ckpt_state *state, struct devices *devices,
                             const s3ckpt_options *options, size_t block_size, s3ckpt_error *error)
{
    *plan = (struct save_plan){0};
    TRY(state_check(state, error));
    plan->features = state->features;
    TRY(hold_all(plan, state, devices, options, error));
    for (size_t i = 0; i < plan->holdings.count; i++) {
        const struct holding *holding = &plan->holdings.items[i];
        uint64_t bit = holding->device == DEVICE_HOST ? 0 : UINT64_C(1) << holding->device;
        plan->devices |= bit;
        plan->early_devices |= holding->phase == PHASE_DEVICE_NOW ? bit : 0;
    }
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++) {
        for (int device = DEVICE_HOST; device < DEVICE_LIMIT; device++)
            if ((device == DEVICE_HOST || (plan->devices >> device & 1)) &&
                !pack_phase(plan, phase, device, block_size))
                return fail_memory(error);
        if (phase == PHASE_HOST)
            plan->early_batches = plan->batches.count;
    }
    return S3CKPT_OK;
}

void save_plan_free(struct save_plan *plan)
{
    for (size_t i = 0; i < plan->holdings.count; i++)
        free(plan->holdings.items[i].item.name);
    free(plan->holdings.items);
    free(plan->slices.items);
    free(plan->batches.items);
    free(plan->scans.items);
    *plan = (struct save_plan){0};
}
