/* Private to lib/codec: what the paths of differences share. docs/codecs.md defines class, rank and step. */
#ifndef CODEC_DELTA_PATH_H
#define CODEC_DELTA_PATH_H

#include "codec/codec.h"
#include "codec/exponents_path.h"

/* The stored layout fixes these. */
enum { CLASSES = 4, COUNT_BITS = 19, ORDER_BITS = 5, CHANGES_MAX = 1 << 18 };

/*
 * A strip of so many groups is worked on while it is in the first-level cache. The writer reads twice as much
 * memory, which its short strips keep busy.
 */
enum { WRITE_GROUPS = 16, READ_GROUPS = 64, STRIP_MAX = READ_GROUPS * GROUP_ELEMENTS, WIDTH_MAX = 4 };

/* The reader looks for so many changes of a class at a time. */
enum { RANKS_AT_ONCE = 32 };

/* Loops work on whole groups of a list, and the writer counts changes only after each strip. */
enum { LIST_ROOM = CHANGES_MAX + STRIP_MAX + 80 };

struct delta_header {
    uint8_t width, limits[CLASSES - 1];
};

/* This is some 15 MiB of addresses, of which a chunk touches a part that grows with its changes. */
struct delta_work {
    /* A change takes at most 41 bits for its rank, 1 for its sign, and 37 + 63 if it is large. */
    uint8_t stored[18 * CHANGES_MAX];
    /*
     * These list a strip's changes. The writer has their places, and the reader their steps and spots, which
     * delta_tally.h defines.
     */
    struct {
        _Alignas(LINE) uint32_t places[STRIP_MAX + GROUP_ELEMENTS], steps[STRIP_MAX + RANKS_AT_ONCE];
        uint16_t spots[STRIP_MAX + RANKS_AT_ONCE];
    } strip;
    struct {
        uint32_t steps[LIST_ROOM], ranks[LIST_ROOM];
    } classes[CLASSES];
    uint32_t numbers[LIST_ROOM], sizes[LIST_ROOM];
};

struct delta_pass {
    struct delta_header header;
    struct delta_work *work; /* The bits that follow the header are in its `stored`. */
    size_t stored_size;      /* Encoding computes this, and applying is given it. */
    size_t size;
    bool wants_crc32c; /* Applying computes the checksum only if this is set. */
    uint32_t raw_crc32c;
};

/* The loops for one kind of processor. All paths write the same bytes, and refuse the same input. */
struct delta_path {
    bool (*is_supported)(void);
    bool (*encode)(struct delta_pass *pass, const uint8_t *base, const uint8_t *raw);
    bool (*apply)(struct delta_pass *pass, uint8_t *raw);
};

extern const struct delta_path delta_avx512, delta_avx2, delta_portable;

/* Lists the paths that this processor can run, fastest first. Returns NULL past the last. */
const struct delta_path *delta_path(size_t number);

static inline uint32_t element_at(const uint8_t *elements, size_t i, size_t width)
{
    typedef uint16_t half __attribute__((aligned(1), may_alias));
    typedef uint32_t word __attribute__((aligned(1), may_alias));
    return width == 1 ? elements[i] : width == 2 ? ((const half *)elements)[i] : ((const word *)elements)[i];
}

/* The key is the eight bits below the sign. */
static inline uint8_t key_of(uint32_t element, size_t width)
{
    return (uint8_t)(width == 1 ? element << 1 : element >> (8 * width - 9));
}

#endif
