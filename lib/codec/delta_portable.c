/*
 * Differences on any little-endian processor. The compiler makes vector code of the loops over a group.
 * delta_loops.h says what each function must do.
 */
#include "codec/delta_path.h"

#define TARGET

/* The multiplication gathers the low bits of eight bytes in the top byte. */
static INLINE uint64_t mask_of(const uint8_t *flags)
{
    uint64_t mask = 0;
    UNROLLED for (size_t i = 0; i < GROUP_ELEMENTS; i += 8) mask |=
        load_word(flags + i) * 0x0102040810204080 >> 56 << i;
    return mask;
}

static INLINE uint64_t differing(const uint8_t *a, const uint8_t *b, size_t width)
{
    uint8_t flags[GROUP_ELEMENTS];
    for (size_t i = 0; i < GROUP_ELEMENTS; i++)
        flags[i] = element_at(a, i, width) != element_at(b, i, width);
    return mask_of(flags);
}

static INLINE void find_above(const uint8_t *group, size_t width, const uint8_t *limits, uint64_t *masks)
{
    uint8_t keys[GROUP_ELEMENTS], flags[GROUP_ELEMENTS];
    for (size_t i = 0; i < GROUP_ELEMENTS; i++)
        keys[i] = key_of(element_at(group, i, width), width);
    for (size_t c = 0; c < CLASSES - 1; c++) {
        for (size_t i = 0; i < GROUP_ELEMENTS; i++)
            flags[i] = keys[i] > limits[c];
        masks[c] = mask_of(flags);
    }
}

/* Few of the bits are set. */
static INLINE uint64_t deposit(uint64_t bits, uint64_t mask)
{
    uint64_t spread = 0;
    int count = __builtin_popcountll(mask);
    for (int passed = 0; bits && __builtin_ctzll(bits) < count; bits &= bits - 1) {
        for (; passed < __builtin_ctzll(bits); passed++)
            mask &= mask - 1;
        spread |= mask & -mask;
    }
    return spread;
}

static INLINE void list_bits(uint64_t bits, uint32_t first, uint32_t *to)
{
    for (; bits; bits &= bits - 1)
        *to++ = first + (uint32_t)__builtin_ctzll(bits);
}

#include "codec/checksum_portable.h"
#include "codec/delta_loops.h"

static bool is_supported(void)
{
    return true;
}

const struct delta_path delta_portable = {is_supported, encode, apply};
