#include "codec/planes.h"

#include "base/error.h"
#include "codec/sample.h"
#include "codec/shuffle.h"

/* The header is the width, then for each plane a 32-bit word: its mode in the low byte, its size above. */
#define HEADER_BYTES(width) (1 + 4 * (width))
#define FIRST_PLANE_AT 64 /* This offset in the coder's output keeps vector stores aligned. */

typedef uint64_t word __attribute__((vector_size(16)));
#define LOW_BITS UINT64_C(0x0101010101010101)

/* Seven-bit mode moves a word at a time. `size` is the bytes left in the row, which may be fewer. */
static inline word load(const uint8_t *from, size_t size)
{
    word value = {0};
    if (size >= sizeof value)
        memcpy(&value, from, sizeof value);
    else
        memcpy(&value, from, size);
    return value;
}

static inline void store(uint8_t *to, size_t size, word value)
{
    if (size >= sizeof value)
        memcpy(to, &value, sizeof value);
    else
        memcpy(to, &value, size);
}

static bool low_bits_clear(const uint8_t *plane, size_t count)
{
    word any = {0};
    for (size_t i = 0; i < count; i += sizeof any)
        any |= load(plane + i, count - i);
    return !((any[0] | any[1]) & LOW_BITS);
}

/* Moves the last eighth of the plane into the unused low bits of the first seven eighths, in place. */
static void pack_seven(uint8_t *plane, size_t count)
{
    size_t row = count / 8;
    for (size_t i = 0; i < row; i += sizeof(word)) {
        word moved = load(plane + count - row + i, row - i);
        for (size_t k = 0; k < 7; k++) {
            uint8_t *at = plane + k * row + i;
            store(at, row - i, load(at, row - i) | (moved >> (k + 1) & LOW_BITS));
        }
    }
}

static void unpack_seven(const uint8_t *packed, uint8_t *plane, size_t count)
{
    size_t row = count / 8;
    for (size_t i = 0; i < row; i += sizeof(word)) {
        word moved = {0};
        for (size_t k = 0; k < 7; k++) {
            word value = load(packed + k * row + i, row - i);
            moved |= (value & LOW_BITS) << (k + 1);
            store(plane + k * row + i, row - i, value & ~LOW_BITS);
        }
        store(plane + count - row + i, row - i, moved);
    }
    memcpy(plane + 7 * row, packed + 7 * row, count % 8);
}

/* Writes one plane at `to`. A plane that is not planned for zstd may overlap the destination. */
static enum plane_mode encode_plane(struct coder *coder, enum plane_plan plan, const uint8_t *plane,
                                    size_t count, uint8_t *to, size_t *size)
{
    if (plan == PLAN_CODE_REPEATS && all_same(plane, count, 1)) {
        *to = *plane;
        *size = 1;
        return PLANE_CONSTANT;
    }
    if (plan >= PLAN_CODE_SYMBOLS) {
        enum zstd_search how = plan == PLAN_CODE_SYMBOLS ? SEARCH_SYMBOLS : SEARCH_REPEATS;
        if ((*size = coder_compress(coder, how, plane, count, to)))
            return PLANE_ZSTD;
    }
    if (to != plane)
        memmove(to, plane, count);
    *size = count;
    if (plan == PLAN_KEEP || !low_bits_clear(to, count))
        return PLANE_RAW;
    pack_seven(to, count);
    *size -= count / 8;
    return PLANE_SEVEN_BITS;
}

size_t planes_encode(struct coder *coder, size_t width, const uint8_t *raw, size_t size, const void **stored)
{
    size_t count = size / width;
    enum plane_plan plans[PLANES_MAX];
    if (size <= HEADER_BYTES(width) + width || !sample_planes(width, raw, count, plans) ||
        !coder_output(coder) || !coder_scratch(coder))
        return 0;
    uint8_t *next = coder->output + FIRST_PLANE_AT, *header = next - HEADER_BYTES(width);

    /* Leading planes that will not be coded are split straight into the output, which saves a copy. */
    uint8_t *planes[PLANES_MAX];
    bool placed = true;
    for (size_t p = 0; p < width; p++) {
        placed = placed && plans[p] < PLAN_CODE_SYMBOLS;
        planes[p] = (placed ? next : coder->scratch) + p * count;
    }
    if (width > 1)
        shuffle_split(width, raw, count, planes);

    header[0] = (uint8_t)width;
    for (size_t p = 0; p < width; p++) {
        size_t plane_size;
        uint32_t entry = encode_plane(coder, plans[p], width > 1 ? planes[p] : raw, count, next, &plane_size);
        entry |= (uint32_t)plane_size << 8;
        memcpy(header + HEADER_BYTES(p), &entry, sizeof entry);
        next += plane_size;
    }
    *stored = header;
    return (size_t)(next - header) < size ? (size_t)(next - header) : 0;
}

/* Decodes a plane into `room` and points *plane at it. For a raw plane it points at the stored bytes. */
static s3ckpt_status decode_plane(struct coder *coder, unsigned mode, const uint8_t *stored, size_t size,
                                  uint8_t *room, size_t count, const uint8_t **plane)
{
    *plane = room;
    if (mode == PLANE_ZSTD)
        return coder_decompress(coder, stored, size, room, count);
    if (mode == PLANE_RAW && size == count)
        *plane = stored;
    else if (mode == PLANE_CONSTANT && size == 1)
        memset(room, *stored, count);
    else if (mode == PLANE_SEVEN_BITS && size == count - count / 8)
        unpack_seven(stored, room, count);
    else
        return S3CKPT_DAMAGED;
    return S3CKPT_OK;
}

s3ckpt_status planes_decode(struct coder *coder, const uint8_t *stored, size_t stored_size, uint8_t *raw,
                            size_t size)
{
    size_t width = stored_size ? stored[0] : 0, at = HEADER_BYTES(width);
    if ((width != 1 && width != 2 && width != 4 && width != 8) || size % width || stored_size < at)
        return S3CKPT_DAMAGED;
    uint8_t *room = width > 1 ? coder_scratch(coder) : raw;
    if (!room)
        return S3CKPT_NO_MEMORY;

    size_t count = size / width;
    const uint8_t *planes[PLANES_MAX];
    for (size_t p = 0; p < width; p++) {
        uint32_t entry;
        memcpy(&entry, stored + HEADER_BYTES(p), sizeof entry);
        size_t plane_size = entry >> 8;
        if (plane_size > stored_size - at)
            return S3CKPT_DAMAGED;
        TRY(decode_plane(coder, entry & 0xff, stored + at, plane_size, room + p * count, count, &planes[p]));
        at += plane_size;
    }
    if (at != stored_size)
        return S3CKPT_DAMAGED;
    if (width > 1)
        shuffle_join(width, planes, count, raw);
    else if (planes[0] != raw)
        memcpy(raw, planes[0], size);
    return S3CKPT_OK;
}
