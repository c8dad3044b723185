/* A view tells where the elements of one box lie: in host memory, on a GPU, or behind an s3ckpt_io. */
#ifndef STATE_VIEW_H
#define STATE_VIEW_H

#include "base/call.h"
#include "device/device.h"
#include "format/box.h"

struct view {
    uint64_t address; /* The box's first element lies here. With callbacks, this is an offset. */
    s3ckpt_io io;     /* io.struct_size is 0 unless the view has callbacks. */
    int ndim;
    size_t item_size;
    struct box box;
    int64_t strides[S3CKPT_MAX_DIMS]; /* The strides count bytes. */
};

/* Moves are the copies that it takes to pack one chunk from a view, or to unpack it into one. */
struct moves {
    struct transfer items[2 * S3CKPT_MAX_DIMS];
    size_t count;
};

enum view_direction { VIEW_TO_CHUNK, CHUNK_TO_VIEW };

/*
 * Plans the moves for the chunk at `packed`, which is `size` bytes of `piece` from its element `start`.
 * Elements that lie outside the view are left out.
 */
void view_moves(const struct view *view, enum view_direction direction, const struct box *piece,
                int64_t start, size_t size, const void *packed, struct moves *moves);

/* Returns where such a chunk lies in the view's own memory, or NULL unless it lies there in one run. */
void *view_run(const struct view *view, const struct box *piece, int64_t start, size_t size);

/* True if the view's elements lie one after another in row-major order. */
bool view_is_dense(const struct view *view);
/* True if a later dimension has a longer stride than an earlier one, as in a transposed matrix. */
bool view_is_permuted(const struct view *view);

/*
 * Performs the moves, or for a GPU submits them. Set `uncached` for a chunk that will not be read soon. No
 * callback is begun once `stop`, which may be NULL, has been requested.
 */
s3ckpt_status view_move(const struct view *view, enum view_direction direction, const struct moves *moves,
                        struct devices *devices, int device, bool uncached, struct watchdog *watchdog,
                        const struct cancel *stop, s3ckpt_error *error);

/* Measures the bytes from the view's first element to the end of its last. Returns false on overflow. */
bool view_span(const struct view *view, uint64_t *span);

#endif
