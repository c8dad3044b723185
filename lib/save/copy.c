#include "save/copy.h"

#include <string.h>

/* A route tells how moves are performed. `direction` matters only for a source on a GPU. */
struct route {
    s3ckpt_job *job;
    enum device_direction direction;
    bool uncached;
    s3ckpt_error *error;
};

static s3ckpt_status submit(const struct route *route, int device, const struct transfer *move)
{
    struct engine *engine = route->job->engine;
    watchdog_enter(&engine->watchdog, WATCHED_MEMORY);
    s3ckpt_status status = device_copy(engine->devices, device, route->direction, move, route->error);
    watchdog_leave(&engine->watchdog, WATCHED_MEMORY);
    return status;
}

static s3ckpt_status run_moves(const struct route *route, const struct source *source,
                               const struct moves *moves)
{
    s3ckpt_job *job = route->job;
    s3ckpt_status status = S3CKPT_OK;
    if (source->device == DEVICE_HOST)
        status = view_move(&source->item.view, VIEW_TO_CHUNK, moves, NULL, DEVICE_HOST, route->uncached,
                           &job->engine->watchdog, &job->stop, route->error);
    for (size_t i = 0; source->device != DEVICE_HOST && !status && i < moves->count; i++)
        status = submit(route, source->device, &moves->items[i]);
    if (status)
        error_prepend(route->error, "\"%s\": ", source->item.name);
    return status;
}

s3ckpt_status copy_moves(s3ckpt_job *job, const struct source *source, const struct moves *moves,
                         s3ckpt_error *error)
{
    return run_moves(&(struct route){.job = job, .error = error}, source, moves);
}

/* Copies the samples of a box. Those of a dense box come in one strided copy. */
static s3ckpt_status copy_probe(struct route route, const struct source *source, char *to)
{
    const struct view *view = &source->item.view;
    const struct probe *probe = &source->role.probe;
    int64_t item_size = (int64_t)view->item_size, size = probe->length * item_size;
    struct moves moves;
    route.uncached = false;
    if (view_is_dense(view)) {
        moves.count = 1;
        moves.items[0] = (struct transfer){.to = (uintptr_t)to,
                                           .from = view->address,
                                           .run = (size_t)size,
                                           .ndim = 1,
                                           .count = {probe->count},
                                           .to_stride = {size},
                                           .from_stride = {probe->spacing * item_size}};
        return run_moves(&route, source, &moves);
    }
    for (int64_t i = 0; i < probe->count; i++) {
        view_moves(view, VIEW_TO_CHUNK, &view->box, i * probe->spacing, (size_t)size, to + i * size, &moves);
        TRY(run_moves(&route, source, &moves));
    }
    return S3CKPT_OK;
}

static bool is_permuted(const struct slice *slice)
{
    return !slice->probe && slice->source->device != DEVICE_HOST &&
           view_is_permuted(&slice->source->item.view);
}

static void moves_of(const struct slice *slice, size_t size, const char *to, struct moves *moves)
{
    view_moves(&slice->source->item.view, VIEW_TO_CHUNK, &slice->source->role.piece, slice->start, size, to,
               moves);
}

/* Copies `size` bytes: the slice, and any that continue it. */
static s3ckpt_status copy_slice(const struct route *route, const struct slice *slice, size_t size, char *to)
{
    if (slice->probe)
        return copy_probe(*route, slice->source, to);
    struct moves moves;
    moves_of(slice, size, to, &moves);
    for (size_t i = 0; is_permuted(slice) && i < moves.count; i++) {
        struct transfer *move = &moves.items[i], link, shuffle;
        if (transfer_split(move, DEVICE_IS_SOURCE, move->to, &link, &shuffle))
            *move = link;
    }
    return run_moves(route, slice->source, &moves);
}

s3ckpt_status copy_reorder(struct batch *batch, s3ckpt_error *error)
{
    struct scratches *scratches = &batch->job->engine->scratches;
    struct scratch *scratch = scratch_take(scratches);
    if (!scratch)
        return fail_memory(error);
    for (const struct slice *slice = batch->slices; slice < batch->slices + batch->plan->slice_count;
         slice++) {
        if (!is_permuted(slice))
            continue;
        struct moves moves;
        moves_of(slice, slice->chunk.raw_size, slice->bytes, &moves);
        for (const struct transfer *move = moves.items; move < moves.items + moves.count; move++) {
            struct transfer link, shuffle;
            if (transfer_split(move, DEVICE_IS_SOURCE, (uintptr_t)scratch->raw, &link, &shuffle)) {
                memcpy(scratch->raw, host_pointer(move->to), transfer_bytes(move));
                transfer_on_host(&shuffle);
            }
        }
    }
    scratch_give(scratches, scratch);
    return S3CKPT_OK;
}

s3ckpt_status copy_from_host(struct batch *batch, s3ckpt_error *error)
{
    s3ckpt_job *job = batch->job;
    struct route route = {.job = job, .uncached = !job->blocking, .error = error};
    bool in_place = job->blocking && batch->plan->phase == PHASE_HOST;
    for (struct slice *slice = batch->slices; slice < batch->slices + batch->plan->slice_count; slice++) {
        const struct source *source = slice->source;
        size_t size = slice->chunk.raw_size;
        slice->bytes = in_place && !slice->probe
                           ? view_run(&source->item.view, &source->role.piece, slice->start, size)
                           : NULL;
        if (slice->bytes)
            continue;
        slice->bytes = batch->block + slice->block_offset;
        TRY(copy_slice(&route, slice, size, batch->block + slice->block_offset));
    }
    return S3CKPT_OK;
}

/* One copy must stay within one allocation, and so within one tensor. Permuted slices are reordered singly.
 */
static bool continues(const struct slice *first, size_t size, const struct slice *next)
{
    return next->source == first->source && !first->probe && !next->probe && !is_permuted(next) &&
           next->start == first->start + (int64_t)(size / first->source->item.view.item_size);
}

/* A GPU's queue has room for only so many copies, and each has a fixed cost, so neighbours share one. */
static s3ckpt_status copy_batches(const struct route *route, struct batch *first, size_t count, char *base)
{
    size_t block_size = pool_block_size(route->job->engine->pool), start = 0, size = 0;
    const struct slice *open = NULL;
    for (size_t i = 0; i < count; i++)
        for (size_t s = 0; s < first[i].plan->slice_count; s++) {
            const struct slice *slice = &first[i].slices[s];
            size_t at = i * block_size + slice->block_offset;
            first[i].permuted |= is_permuted(slice);
            if (open && at == start + size && continues(open, size, slice)) {
                size += slice->chunk.raw_size;
                continue;
            }
            if (open)
                TRY(copy_slice(route, open, size, base + start));
            open = slice;
            start = at;
            size = slice->chunk.raw_size;
        }
    return open ? copy_slice(route, open, size, base + start) : S3CKPT_OK;
}

s3ckpt_status copy_to_spare(struct batch *first, size_t count, s3ckpt_error *error)
{
    return copy_batches(&(struct route){first->job, WITHIN_DEVICE, false, error}, first, count, first->spare);
}

s3ckpt_status copy_from_gpu(struct batch *first, size_t count, s3ckpt_error *error)
{
    struct route route = {first->job, DEVICE_TO_HOST, false, error};
    for (struct batch *batch = first; batch < first + count; batch++)
        for (size_t s = 0; s < batch->plan->slice_count; s++)
            batch->slices[s].bytes = batch->block + batch->slices[s].block_offset;
    if (!first->spare)
        return copy_batches(&route, first, count, first->block);
    const struct batch *last = &first[count - 1];
    struct transfer all = {.to = (uintptr_t)first->block,
                           .from = (uintptr_t)first->spare,
                           .run = (size_t)(last->block - first->block) + last->plan->size};
    return submit(&route, first->plan->device, &all);
}
