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

/* Counts the set bits up to each byte, to find the byte in which this one lies. Making a coder fills the
 * table. */
static INLINE size_t nth_bit(uint64_t bits, size_t n)
{
    const uint64_t each_byte = 0x0101010101010101;
    uint64_t twos = bits - (bits >> 1 & 0x55 * each_byte);
    uint64_t fours = (twos & 0x33 * each_byte) + (twos >> 2 & 0x33 * each_byte);
    uint64_t up_to = ((fours + (fours >> 4)) & 0x0f * each_byte) * each_byte;
    uint64_t bytes_passed = ((0x80 | n) * each_byte - up_to) >> 7 & each_byte;
    size_t first = 8 * (size_t)(bytes_passed * each_byte >> 56);
    n -= (uint8_t)(up_to << 8 >> first);
    return first + (uint8_t)(set_bit_positions[0][(uint8_t)(bits >> first)] >> 8 * n);
}

static INLINE void list_bits(uint64_t bits, uint32_t first, uint32_t *to)
{
    for (; bits; bits &= bits - 1)
        *to++ = first + (uint32_t)__builtin_ctzll(bits);
}

typedef uint32_t lanes __attribute__((vector_size(16)));

static INLINE lanes words_at(const uint8_t *from, lanes places)
{
    lanes words = {0};
    UNROLLED for (size_t i = 0; i < 4; i++) words[i] =
        (uint32_t)(load_word(from + places[i] / 8) >> places[i] % 8);
    return words;
}

static INLINE size_t group_of(const uint16_t *before, uint16_t rank)
{
    size_t group = 0;
    UNROLLED for (size_t step = READ_GROUPS / 2; step; step /= 2) group +=
        step & -(size_t)(before[group + step] <= rank);
    return group;
}

#include "codec/checksum_portable.h"
#include "codec/delta_tally.h"

#include "codec/delta_loops.h"

static bool is_supported(void)
{
    return true;
}

const struct delta_path delta_portable = {is_supported, encode, apply};
