#include "save/plan.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_SHARERS = 16, SAMPLES = 4, SAMPLE_BYTES = 1024 };

static uint64_t held_bytes(const struct item *item)
{
    return item->empty ? 0 : (uint64_t)box_elements(item->view.ndim, &item->view.box) * item->view.item_size;
}

/* Cuts along the outermost dimension that divides about evenly, so that a share is usually one run of memory.
 */
static bool take_share(const struct view *view, int replica, int sharers, struct box *share)
{
    int along = 0;
    for (int d = 0; d < view->ndim; d++) {
        int64_t extent = view->box.extent[d];
        bool even = extent % sharers == 0 || extent >= INT64_C(16) * sharers;
        if (even || extent > view->box.extent[along])
            along = d;
        if (even)
            break;
    }
    int64_t each = view->box.extent[along] / sharers, spare = view->box.extent[along] % sharers;
    *share = view->box;
    share->offset[along] += each * replica + MIN(replica, spare);
    share->extent[along] = each + (replica < spare);
    return replica < sharers && share->extent[along] > 0;
}

static void choose_role(struct holding *holding, int world_size)
{
    const struct item *item = &holding->item;
    bool tensor = item->form.kind == S3CKPT_KIND_TENSOR, strict = item->flags & S3CKPT_MUST_MATCH;
    holding->piece = item->view.box;
    holding->loose = !tensor && !(item->flags & S3CKPT_PER_RANK) && !(strict && item->replicas > 1);
    holding->claims = holding->loose ? world_size > 1 : item->replicas > 1 && !item->empty;
    if (item->replicas > 1 && strict && held_bytes(item) > SMALL_REPLICA)
        holding->stores =
            take_share(&item->view, item->replica, MIN(item->replicas, MOST_SHARERS), &holding->piece);
    else
        holding->stores = item->replica == 0 && (!item->empty || holding->loose);
}

static s3ckpt_status hold(struct holding *holding, const struct item *given, struct devices *devices,
                          int world_size, s3ckpt_error *error)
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
    choose_role(holding, world_size);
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
                              int world_size, s3ckpt_error *error)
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
            status =
                hold(&plan->holdings.items[plan->holdings.count++], sorted[i], devices, world_size, error);
    }
    free(sorted);
    return status;
}

/* Appends slices for `size` bytes from element `start`, cut to fill each block. False if memory runs out. */
static bool pack(struct save_plan *plan, const struct holding *holding, bool sample, int64_t start,
                 uint64_t size, size_t block_size)
{
    size_t item_size = holding->item.view.item_size;
    while (size) {
        struct batch_plan *batch = plan->batches.count ? &plan->batches.items[plan->batches.count - 1] : NULL;
        if (!batch || batch->phase != holding->phase || batch->device != holding->device ||
            block_size - batch->size < item_size) {
            if (!array_push(&plan->batches,
                            (struct batch_plan){plan->slices.count, 0, 0, holding->device, holding->phase}))
                return false;
            continue;
        }
        size_t taken = MIN(MIN(size, CHUNK_MAX), (block_size - batch->size) / item_size * item_size);
        if (!array_push(
                &plan->slices,
                (struct slice){holding, sample, start, batch->size, {.raw_size = (uint32_t)taken}, NULL, 0}))
            return false;
        batch->slice_count++;
        batch->size += taken;
        start += (int64_t)(taken / item_size);
        size -= taken;
    }
    return true;
}

static bool pack_samples(struct save_plan *plan, const struct holding *holding, size_t block_size)
{
    uint64_t bytes = held_bytes(&holding->item);
    if (bytes <= SMALL_REPLICA)
        return pack(plan, holding, true, 0, bytes, block_size);
    int64_t spacing = (int64_t)((bytes - SAMPLE_BYTES) / holding->item.view.item_size / (SAMPLES - 1));
    for (int i = 0; i < SAMPLES; i++)
        if (!pack(plan, holding, true, i * spacing, SAMPLE_BYTES, block_size))
            return false;
    return true;
}

static bool pack_holding(struct save_plan *plan, struct holding *holding, size_t block_size)
{
    const struct view *view = &holding->item.view;
    uint64_t bytes =
        holding->stores ? (uint64_t)box_elements(view->ndim, &holding->piece) * view->item_size : 0;
    holding->first_slice = plan->slices.count;
    if (holding->claims && !pack_samples(plan, holding, block_size))
        return false;
    holding->sample_count = plan->slices.count - holding->first_slice;
    if (!pack(plan, holding, false, 0, bytes, block_size))
        return false;
    holding->chunk_count = plan->slices.count - holding->first_slice - holding->sample_count;
    plan->bytes += bytes;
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
                             int world_size, size_t block_size, s3ckpt_error *error)
{
    *plan = (struct save_plan){0};
    TRY(state_check(state, error));
    plan->features = state->features;
    TRY(hold_all(plan, state, devices, world_size, error));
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
    *plan = (struct save_plan){0};
}

const struct box *slice_box(const struct slice *slice)
{
    return slice->sample ? &slice->holding->item.view.box : &slice->holding->piece;
}
