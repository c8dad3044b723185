#include "device/transfer.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/size.h"

enum { LINE = 64, PAGE = 4096, PAGES_AT_ONCE = 4, TILE = 32 };

static bool is_empty(const struct transfer *transfer)
{
    for (int d = 0; d < transfer->ndim; d++)
        if (transfer->count[d] == 0)
            return true;
    return transfer->run == 0;
}

/* True if one iteration of a loop with this stride spans exactly `count` iterations of an inner one. */
static bool continues(int64_t stride, int64_t count, int64_t inner_stride)
{
    int64_t span;
    return checked_mul(count, inner_stride, &span) && span == stride;
}

void transfer_simplify(struct transfer *transfer)
{
    if (is_empty(transfer)) {
        transfer->run = 0;
        transfer->ndim = 0;
        return;
    }
    int kept = 0;
    for (int d = 0; d < transfer->ndim; d++) {
        int64_t count = transfer->count[d], to = transfer->to_stride[d], from = transfer->from_stride[d];
        if (count == 1)
            continue;
        if (kept > 0 && continues(transfer->to_stride[kept - 1], count, to) &&
            continues(transfer->from_stride[kept - 1], count, from))
            count *= transfer->count[--kept];
        transfer->count[kept] = count;
        transfer->to_stride[kept] = to;
        transfer->from_stride[kept++] = from;
    }
    if (kept > 0 && transfer->to_stride[kept - 1] == (int64_t)transfer->run &&
        transfer->from_stride[kept - 1] == (int64_t)transfer->run)
        transfer->run *= (size_t)transfer->count[--kept];
    transfer->ndim = kept;
}

size_t transfer_bytes(const struct transfer *transfer)
{
    size_t bytes = transfer->run;
    for (int d = 0; d < transfer->ndim; d++)
        bytes *= (size_t)transfer->count[d];
    return bytes;
}

bool transfer_split(const struct transfer *transfer, enum device_side side, uint64_t middle,
                    struct transfer *link, struct transfer *shuffle)
{
    bool outward = side == DEVICE_IS_SOURCE;
    const int64_t *on_device = outward ? transfer->from_stride : transfer->to_stride;
    *link = *shuffle = *transfer;
    *(outward ? &link->to : &link->from) = *(outward ? &shuffle->from : &shuffle->to) = middle;
    /* The link's loops are those of the transfer, from the GPU's shortest stride outwards. */
    bool placed[S3CKPT_MAX_DIMS] = {0};
    int64_t dense = (int64_t)transfer->run;
    for (int place = transfer->ndim - 1; place >= 0; place--) {
        int next = -1;
        for (int d = 0; d < transfer->ndim; d++)
            if (!placed[d] && (next < 0 || on_device[d] <= on_device[next]))
                next = d;
        placed[next] = true;
        link->count[place] = transfer->count[next];
        (outward ? link->from_stride : link->to_stride)[place] = on_device[next];
        (outward ? link->to_stride : link->from_stride)[place] = dense;
        (outward ? shuffle->from_stride : shuffle->to_stride)[next] = dense;
        dense *= transfer->count[next];
    }
    transfer_simplify(link);
    return link->run > transfer->run;
}

int transfer_walk(const struct transfer *transfer, int depth,
                  int (*visit)(void *user, uint64_t to, uint64_t from), void *user)
{
    if (is_empty(transfer))
        return 0;
    int64_t turn[S3CKPT_MAX_DIMS] = {0};
    uint64_t to = transfer->to, from = transfer->from;
    for (;;) {
        int result = visit(user, to, from);
        if (result != 0)
            return result;
        int d = depth - 1;
        for (; d >= 0 && turn[d] + 1 == transfer->count[d]; d--) {
            to -= (uint64_t)(turn[d] * transfer->to_stride[d]);
            from -= (uint64_t)(turn[d] * transfer->from_stride[d]);
            turn[d] = 0;
        }
        if (d < 0)
            return 0;
        turn[d]++;
        to += (uint64_t)transfer->to_stride[d];
        from += (uint64_t)transfer->from_stride[d];
    }
}

/* A plane is the two innermost loops of a transfer. */
struct plane {
    size_t run, rows, columns;
    size_t to_row, from_row, to_column, from_column;
};

static inline void copy_tile(const struct plane *plane, char *to, const char *from, size_t rows,
                             size_t columns, size_t run)
{
    const struct plane p = *plane;
    for (size_t row = 0; row < rows; row++, to += p.to_row, from += p.from_row)
        for (size_t column = 0; column < columns; column++)
            memcpy(to + column * p.to_column, from + column * p.from_column, run);
}

/* A constant size turns the memcpy of one element into a move. */
static void copy_tile_of_any_run(const struct plane *plane, char *to, const char *from, size_t rows,
                                 size_t columns)
{
    if (plane->run == 1)
        copy_tile(plane, to, from, rows, columns, 1);
    else if (plane->run == 2)
        copy_tile(plane, to, from, rows, columns, 2);
    else if (plane->run == 4)
        copy_tile(plane, to, from, rows, columns, 4);
    else if (plane->run == 8)
        copy_tile(plane, to, from, rows, columns, 8);
    else
        copy_tile(plane, to, from, rows, columns, plane->run);
}

/* Copies in tiles, so that a transposition uses each cache line in full before it is evicted. */
static int copy_plane(void *user, uint64_t to, uint64_t from)
{
    const struct plane *plane = user;
    bool transposes = plane->to_column > plane->to_row || plane->from_column > plane->from_row;
    size_t width = transposes ? TILE : plane->columns;
    for (size_t row = 0; row < plane->rows; row += TILE)
        for (size_t column = 0; column < plane->columns; column += width)
            copy_tile_of_any_run(plane, host_pointer(to + row * plane->to_row + column * plane->to_column),
                                 host_pointer(from + row * plane->from_row + column * plane->from_column),
                                 MIN(TILE, plane->rows - row), MIN(width, plane->columns - column));
    return 0;
}

void transfer_on_host(const struct transfer *transfer)
{
    struct plane plane = {.run = transfer->run, .rows = 1, .columns = 1};
    int depth = transfer->ndim;
    if (depth > 0) {
        plane.columns = (size_t)transfer->count[--depth];
        plane.to_column = (size_t)transfer->to_stride[depth];
        plane.from_column = (size_t)transfer->from_stride[depth];
    }
    if (depth > 0) {
        plane.rows = (size_t)transfer->count[--depth];
        plane.to_row = (size_t)transfer->to_stride[depth];
        plane.from_row = (size_t)transfer->from_stride[depth];
    }
    transfer_walk(transfer, depth, copy_plane, &plane);
}

#ifdef __SSE2__

static inline void stream_line(char *to, const char *from)
{
    const __m128i *in = (const void *)from;
    __m128i *out = (void *)to;
    __m128i a = _mm_loadu_si128(in), b = _mm_loadu_si128(in + 1);
    __m128i c = _mm_loadu_si128(in + 2), d = _mm_loadu_si128(in + 3);
    _mm_stream_si128(out, a);
    _mm_stream_si128(out + 1, b);
    _mm_stream_si128(out + 2, c);
    _mm_stream_si128(out + 3, d);
}

static int stream_run(void *user, uint64_t to_address, uint64_t from_address)
{
    size_t size = *(const size_t *)user, at = -to_address % LINE;
    char *to = host_pointer(to_address);
    const char *from = host_pointer(from_address);
    memcpy(to, from, at);
    /*
     * Intel's processors prefetch within each page, so several pages at once keep more reads in flight. On an
     * AMD EPYC that takes nearly twice as long as going straight through.
     */
    const size_t block = (size_t)PAGES_AT_ONCE * PAGE;
    for (; !__builtin_cpu_is("amd") && size - at >= block; at += block)
        for (size_t line = at; line < at + PAGE; line += LINE)
            for (size_t i = line; i < line + block; i += PAGE) {
                __builtin_prefetch(from + i + LINE);
                stream_line(to + i, from + i);
            }
    for (; size - at >= LINE; at += LINE)
        stream_line(to + at, from + at);
    memcpy(to + at, from + at, size - at);
    return 0;
}

void transfer_on_host_uncached(const struct transfer *transfer)
{
    size_t run = transfer->run;
    if (run < PAGE) {
        transfer_on_host(transfer);
        return;
    }
    transfer_walk(transfer, transfer->ndim, stream_run, &run);
    /* Locks do not order streaming stores. */
    _mm_sfence();
}

#else

/* Arm cores notice a run of whole-line stores and bypass the cache by themselves. */
void transfer_on_host_uncached(const struct transfer *transfer)
{
    transfer_on_host(transfer);
}

#endif
