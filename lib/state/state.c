#include "state/state.h"

#include <stdlib.h>
#include <string.h>

#include "format/feature.h"
#include "format/limits.h"

#define KNOWN_FLAGS (2u * S3CKPT_TIED - 1)
#define invalid(error, text) fail(error, S3CKPT_INVALID, text)

s3ckpt_status s3ckpt_state_new(s3ckpt_state **state)
{
    *state = calloc(1, sizeof **state);
    return *state ? S3CKPT_OK : S3CKPT_NO_MEMORY;
}

void s3ckpt_state_free(s3ckpt_state *state)
{
    if (!state)
        return;
    for (size_t i = 0; i < state->items.count; i++)
        free(state->items.items[i].name);
    free(state->items.items);
    free(state);
}

s3ckpt_status state_check(const s3ckpt_state *state, s3ckpt_error *error)
{
    if (!state)
        return invalid(error, "the state is NULL");
    return state->error.status ? error_copy(error, &state->error) : S3CKPT_OK;
}

s3ckpt_status item_locate(const struct item *item, struct devices *devices, int *device, s3ckpt_error *error)
{
    uint64_t span;
    *device = DEVICE_HOST;
    if (!item->empty && !item->view.io.struct_size && view_span(&item->view, &span))
        TRY(device_locate(devices, (const void *)(uintptr_t)item->view.address, span, device, error));
    if (item->scalar && *device != DEVICE_HOST)
        return fail(error, S3CKPT_INVALID, "\"%s\" is a number in GPU memory; add it as a tensor",
                    item->name);
    return S3CKPT_OK;
}

void s3ckpt_state_fail(s3ckpt_state *state, const char *message)
{
    if (state && !state->error.status)
        error_set(&state->error, S3CKPT_INVALID, "%s", message ? message : "the state could not be gathered");
}

s3ckpt_status s3ckpt_state_require(s3ckpt_state *state, const char *feature)
{
    if (!state)
        return S3CKPT_INVALID;
    if (feature && features_add(&state->features, feature, NULL) == S3CKPT_OK)
        return S3CKPT_OK;
    if (!state->error.status)
        error_set(&state->error, S3CKPT_INVALID,
                  "the state requires the feature \"%.64s\", which this build does not know; upgrade s3ckpt",
                  feature ? feature : "");
    return S3CKPT_INVALID;
}

static s3ckpt_status push(s3ckpt_state *state, const char *name, struct item item, s3ckpt_error *error)
{
    item.name = strdup(name);
    if (item.name && array_push(&state->items, item))
        return S3CKPT_OK;
    free(item.name);
    return fail_memory(error);
}

static s3ckpt_status describe_role(const s3ckpt_tensor *tensor, struct item *item, s3ckpt_error *error)
{
    unsigned flags = tensor->flags;
    if (flags & ~KNOWN_FLAGS)
        return invalid(error, "it has an unknown flag");
    if (tensor->replicas < 0 || tensor->replica < 0 || tensor->replica >= MAX(tensor->replicas, 1))
        return invalid(error, "its replica must be from 0 to replicas - 1");
    if ((flags & S3CKPT_PER_RANK) && tensor->replicas > 1)
        return invalid(error, "it cannot be both per rank and replicated");
    if ((flags & S3CKPT_MUST_MATCH) && (flags & S3CKPT_MAY_DIFFER))
        return invalid(error, "it has both S3CKPT_MUST_MATCH and S3CKPT_MAY_DIFFER");
    if (tensor->from_rank < 0 || (tensor->from_rank && !(flags & S3CKPT_FROM_RANK)))
        return invalid(error, "its from_rank needs S3CKPT_FROM_RANK, and must not be negative");
    item->replica = tensor->replica;
    item->replicas = tensor->replicas;
    item->flags = flags & S3CKPT_FROM_RANK ? flags | S3CKPT_PER_RANK : flags;
    item->from_rank = tensor->from_rank;
    return S3CKPT_OK;
}

static s3ckpt_status describe_memory(const s3ckpt_tensor *tensor, struct item *item, s3ckpt_error *error)
{
    struct view *view = &item->view;
    *view = (struct view){.address = (uintptr_t)tensor->data,
                          .ndim = tensor->ndim,
                          .item_size = s3ckpt_dtype_size(tensor->dtype)};
    for (int d = 0; d < view->ndim; d++) {
        view->box.offset[d] = tensor->offset ? tensor->offset[d] : 0;
        view->box.extent[d] =
            tensor->extent ? tensor->extent[d] : tensor->shape[d] - MAX(view->box.offset[d], 0);
        item->empty |= view->box.extent[d] == 0;
    }
    /* Frameworks give an empty shard any offset, even one past the end. */
    if (item->empty)
        view->box = (struct box){0};
    if (!form_holds(&item->form, &view->box))
        return fail(error, S3CKPT_INVALID, "its box of %s at %s is not within its shape %s",
                    point_label(view->ndim, view->box.extent).text,
                    point_label(view->ndim, view->box.offset).text,
                    point_label(view->ndim, tensor->shape).text);

    box_strides(view->ndim, &view->box, view->item_size, view->strides);
    for (int d = 0; tensor->strides && d < view->ndim; d++)
        if (tensor->strides[d] < 0 || !checked_mul(tensor->strides[d], view->item_size, &view->strides[d]))
            return invalid(error, "a stride is negative or too large");
    uint64_t span;
    if (!view_span(view, &span))
        return invalid(error, "its strides reach too far");
    if (tensor->io && tensor->data)
        return invalid(error, "it has both data and io");
    return tensor->io ? options_copy(&view->io, sizeof view->io, tensor->io, "s3ckpt_io", error) : S3CKPT_OK;
}

/* Adds `count` elements of the item's box from `start`, as boxes that lie one after another in memory. */
static s3ckpt_status push_range(s3ckpt_state *state, const char *name, struct item item, int64_t start,
                                int64_t count, s3ckpt_error *error)
{
    struct view *view = &item.view;
    struct box held = view->box;
    while (count) {
        int64_t taken = box_take(view->ndim, &held, start, count, &view->box);
        box_strides(view->ndim, &view->box, view->item_size, view->strides);
        TRY(push(state, name, item, error));
        view->address += (uint64_t)taken * view->item_size;
        start += taken;
        count -= taken;
    }
    return S3CKPT_OK;
}

static s3ckpt_status add(s3ckpt_state *state, const char *name, const s3ckpt_tensor *tensor, s3ckpt_kind kind,
                         enum scalar scalar, s3ckpt_error *error)
{
    if (!name || strlen(name) > LIMIT_ENTRY_NAME)
        return invalid(error, "a name must be given, of at most 4096 bytes");
    struct item item = {.form = {kind, tensor->dtype, tensor->ndim}, .scalar = scalar};
    memcpy(item.form.shape, tensor->shape, sizeof item.form.shape);
    if (!form_valid(&item.form))
        return invalid(error, "it needs a known dtype, 0 to 8 dimensions, and a shape of at most 2^60 bytes");
    TRY(describe_role(tensor, &item, error));
    TRY(describe_memory(tensor, &item, error));

    int64_t count = box_elements(item.view.ndim, &item.view.box);
    const s3ckpt_range *flat = tensor->flat;
    if (flat) {
        if (flat->start < 0 || flat->count < 0 || tensor->strides)
            return invalid(error, "a flat range must not be negative, and takes no strides");
        count = MIN(flat->count, MAX(count - flat->start, 0));
    }
    item.empty = count == 0;
    item.flat = flat != NULL;
    if (!item.empty && !tensor->data && !tensor->io)
        return invalid(error, "its data is NULL");
    item.large = (uint64_t)count * item.view.item_size > SMALL_REPLICA;
    return flat && count ? push_range(state, name, item, flat->start, count, error)
                         : push(state, name, item, error);
}

static s3ckpt_status remember(s3ckpt_state *state, const char *name, s3ckpt_status status,
                              s3ckpt_error *error)
{
    if (status && !state->error.status) {
        error_prepend(error, "entry \"%.256s\": ", name ? name : "");
        state->error = *error;
    }
    return status;
}

s3ckpt_status s3ckpt_add_tensor(s3ckpt_state *state, const char *name, const s3ckpt_tensor *tensor)
{
    if (!state)
        return S3CKPT_INVALID;
    s3ckpt_error error;
    s3ckpt_tensor copy;
    s3ckpt_status status = options_copy(&copy, sizeof copy, tensor, "s3ckpt_tensor", &error);
    if (!status)
        status = add(state, name, &copy, S3CKPT_KIND_TENSOR, SCALAR_NONE, &error);
    return remember(state, name, status, &error);
}

static s3ckpt_status add_blob(s3ckpt_state *state, const char *name, const s3ckpt_blob *given,
                              enum scalar scalar)
{
    if (!state)
        return S3CKPT_INVALID;
    s3ckpt_error error;
    s3ckpt_blob blob;
    s3ckpt_status status = options_copy(&blob, sizeof blob, given, "s3ckpt_blob", &error);
    if (!status && ((unsigned)blob.kind >= S3CKPT_KIND_TENSOR || blob.length > LIMIT_ENTRY_BYTES ||
                    (unsigned)blob.from_rank >= LIMIT_RANKS))
        status = invalid(&error, "its kind, length or from_rank is out of range");
    if (!status)
        status =
            add(state, name,
                &S3CKPT_TENSOR(.data = blob.data, .io = blob.io, .dtype = S3CKPT_U8, .ndim = 1,
                               .shape = {(int64_t)blob.length}, .replica = blob.replica,
                               .replicas = blob.replicas, .flags = blob.flags, .from_rank = blob.from_rank),
                blob.kind, scalar, &error);
    return remember(state, name, status, &error);
}

s3ckpt_status s3ckpt_add_blob(s3ckpt_state *state, const char *name, const s3ckpt_blob *blob)
{
    return add_blob(state, name, blob, SCALAR_NONE);
}

s3ckpt_status s3ckpt_add_bytes(s3ckpt_state *state, const char *name, void *data, size_t length,
                               unsigned flags)
{
    return add_blob(state, name, &S3CKPT_BLOB(.data = data, .length = length, .flags = flags), SCALAR_NONE);
}

s3ckpt_status s3ckpt_add_int(s3ckpt_state *state, const char *name, int64_t *value)
{
    return add_blob(state, name,
                    &S3CKPT_BLOB(.data = value, .length = sizeof *value, .kind = S3CKPT_KIND_VALUE),
                    SCALAR_INT);
}

s3ckpt_status s3ckpt_add_double(s3ckpt_state *state, const char *name, double *value)
{
    return add_blob(state, name,
                    &S3CKPT_BLOB(.data = value, .length = sizeof *value, .kind = S3CKPT_KIND_VALUE),
                    SCALAR_DOUBLE);
}
