/* The path for any little-endian processor. exponents_loops.h says what each function must do. */
#include "codec/exponents_path.h"

#define TARGET
typedef uint8_t vector __attribute__((vector_size(16)));
typedef uint64_t two_words __attribute__((vector_size(16)));

#define LOW_BITS UINT64_C(0x0101010101010101)

static INLINE vector rotate(vector v, size_t width, unsigned bits)
{
    typedef uint16_t halves __attribute__((vector_size(16)));
    typedef uint32_t words __attribute__((vector_size(16)));
    if (width == 2)
        return (vector)((halves)v >> (int)bits | (halves)v << (int)(-bits % 16));
    return (vector)((words)v >> bits | (words)v << -bits % 32);
}

static INLINE vector blend(vector mask, vector a, vector b)
{
    return b ^ ((a ^ b) & mask);
}

static INLINE uint64_t look_up(const uint8_t *table, uint64_t indexes)
{
    uint64_t found = 0;
    UNROLLED for (size_t i = 0; i < 64; i += 8) found |= (uint64_t)table[indexes >> i & 0xff] << i;
    return found;
}

static INLINE vector symbols_of(const uint8_t *table, vector codes)
{
    return (vector)(two_words){look_up(table, ((two_words)codes)[0]), look_up(table, ((two_words)codes)[1])};
}

static INLINE vector codes_of(const struct code_tables *tables, vector symbols)
{
    return symbols_of(tables->code_by_symbol, symbols);
}

/* The multiplication gathers the low bits of eight bytes in the top byte. */
static INLINE uint64_t get_plane(const vector group[], unsigned bit)
{
    uint64_t plane = 0;
    UNROLLED for (size_t i = 0; i < 8; i++) plane |=
        (((two_words)group[i / 2])[i % 2] >> bit & LOW_BITS) * 0x0102040810204080 >> 56 << 8 * i;
    return plane;
}

static INLINE void add_plane(vector group[], unsigned bit, const uint8_t *from)
{
    vector own_bit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    UNROLLED for (size_t i = 0; i < 4; i++)
    {
        vector bytes = (vector)(two_words){from[2 * i] * LOW_BITS, from[2 * i + 1] * LOW_BITS};
        group[i] |= (vector)((bytes & own_bit) == own_bit) & (uint8_t)(1 << bit);
    }
}

static INLINE void compact(const vector group[], uint64_t mask, uint8_t *to)
{
    for (; mask; mask &= mask - 1)
        *to++ = ((const uint8_t *)group)[__builtin_ctzll(mask)];
}

static INLINE void expand(vector group[], uint64_t mask, const vector hits[], const uint8_t *from)
{
    (void)hits;
    for (; mask; mask &= mask - 1)
        ((uint8_t *)group)[__builtin_ctzll(mask)] = *from++;
}

#define stream store
#define end_streams()

#include "codec/checksum_portable.h"
#include "codec/exponents_loops.h"

static bool is_supported(void)
{
    return true;
}

const struct exponent_path exponents_portable = {"portable C", is_supported, encode_blocks, decode_blocks};
