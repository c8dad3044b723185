#include "state/view.h"

#include <errno.h>

#include "base/size.h"

static bool continues(const struct transfer *first, const struct transfer *second)
{
    return !first->ndim && !second->ndim && first->to + first->run == second->to &&
           first->from + first->run == second->from;
}

static void add_move(const struct view *view, enum view_direction direction, const struct box *part,
                     const struct box *common, uint64_t packed, struct moves *moves)
{
    int64_t packed_strides[S3CKPT_MAX_DIMS];
    box_strides(view->ndim, part, view->item_size, packed_strides);
    uint64_t in_chunk = packed + (uint64_t)box_distance(view->ndim, part, common, packed_strides);
    uint64_t in_view = view->address + (uint64_t)box_distance(view->ndim, &view->box, common, view->strides);

    bool out = direction == VIEW_TO_CHUNK;
    struct transfer *move = &moves->items[moves->count];
    *move = (struct transfer){.to = out ? in_chunk : in_view,
                              .from = out ? in_view : in_chunk,
                              .run = view->item_size,
                              .ndim = view->ndim};
    for (int d = 0; d < view->ndim; d++) {
        move->count[d] = common->extent[d];
        move->to_stride[d] = out ? packed_strides[d] : view->strides[d];
        move->from_stride[d] = out ? view->strides[d] : packed_strides[d];
    }
    transfer_simplify(move);
    if (moves->count && continues(move - 1, move))
        move[-1].run += move->run;
    else
        moves->count++;
}

void view_moves(const struct view *view, enum view_direction direction, const struct box *piece,
                int64_t start, size_t size, const void *packed, struct moves *moves)
{
    int64_t count = (int64_t)(size / view->item_size);
    moves->count = 0;
    for (int64_t done = 0; done < count;) {
        struct box part, common;
        int64_t taken = box_take(view->ndim, piece, start + done, count - done, &part);
        if (box_intersect(view->ndim, &part, &view->box, &common))
            add_move(view, direction, &part, &common, (uintptr_t)packed + (uint64_t)done * view->item_size,
                     moves);
        done += taken;
    }
}

void *view_run(const struct view *view, const struct box *piece, int64_t start, size_t size)
{
    if (view->io.struct_size)
        return NULL;
    struct moves moves;
    view_moves(view, VIEW_TO_CHUNK, piece, start, size, NULL, &moves);
    bool whole = moves.count == 1 && !moves.items[0].ndim && moves.items[0].run == size;
    return whole ? (void *)(uintptr_t)moves.items[0].from : NULL;
}

bool view_is_dense(const struct view *view)
{
    int64_t dense[S3CKPT_MAX_DIMS];
    box_strides(view->ndim, &view->box, view->item_size, dense);
    for (int d = 0; d < view->ndim; d++)
        if (view->box.extent[d] > 1 && view->strides[d] != dense[d])
            return false;
    return true;
}

bool view_is_permuted(const struct view *view)
{
    int64_t outer = INT64_MAX;
    for (int d = 0; d < view->ndim; d++) {
        if (view->box.extent[d] > 1 && view->strides[d] > outer)
            return true;
        outer = view->box.extent[d] > 1 ? view->strides[d] : outer;
    }
    return false;
}

struct io_move {
    const s3ckpt_io *io;
    enum view_direction direction;
    size_t run;
    struct watchdog *watchdog;
    const struct cancel *stop;
};

static int call_io(void *user, uint64_t to, uint64_t from)
{
    const struct io_move *move = user;
    if (move->stop && atomic_load(&move->stop->requested))
        return ECANCELED;
    bool reading = move->direction == VIEW_TO_CHUNK;
    enum watched kind = reading ? WATCHED_READ_CALLBACK : WATCHED_WRITE_CALLBACK;
    watchdog_enter(move->watchdog, kind);
    int number = reading ? move->io->read(move->io->user, from, (void *)(uintptr_t)to, move->run)
                         : move->io->write(move->io->user, to, (void *)(uintptr_t)from, move->run);
    watchdog_leave(move->watchdog, kind);
    return number;
}

s3ckpt_status view_move(const struct view *view, enum view_direction direction, const struct moves *moves,
                        struct devices *devices, int device, bool uncached, struct watchdog *watchdog,
                        const struct cancel *stop, s3ckpt_error *error)
{
    s3ckpt_status status = S3CKPT_OK;
    for (size_t i = 0; !status && i < moves->count; i++) {
        const struct transfer *move = &moves->items[i];
        if (view->io.struct_size) {
            int number = transfer_walk(move, move->ndim, call_io,
                                       &(struct io_move){&view->io, direction, move->run, watchdog, stop});
            if (number)
                return fail_system(error, number,
                                   direction == VIEW_TO_CHUNK ? "cannot read it" : "cannot write it");
            continue;
        }
        watchdog_enter(watchdog, WATCHED_MEMORY);
        if (device != DEVICE_HOST)
            status = device_copy(devices, device,
                                 direction == VIEW_TO_CHUNK ? DEVICE_TO_HOST : HOST_TO_DEVICE, move, error);
        else if (uncached)
            transfer_on_host_uncached(move);
        else
            transfer_on_host(move);
        watchdog_leave(watchdog, WATCHED_MEMORY);
    }
    return status;
}

bool view_span(const struct view *view, uint64_t *span)
{
    int64_t total = (int64_t)view->item_size, reach;
    for (int d = 0; d < view->ndim; d++)
        if (!checked_mul(MAX(view->box.extent[d] - 1, 0), view->strides[d], &reach) ||
            !checked_add(total, reach, &total))
            return false;
    *span = (uint64_t)total;
    return true;
}
