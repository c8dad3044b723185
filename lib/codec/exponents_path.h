/* What the paths of CODEC_EXPONENTS share. exponents_loops.h says what each path must define. */
#ifndef CODEC_EXPONENTS_PATH_H
#define CODEC_EXPONENTS_PATH_H

#include <string.h>

#include "codec/crc32c.h"
#include "codec/exponents.h"

#define INLINE inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 8")

enum { LINE = 64 };

extern const struct exponent_path exponents_avx512, exponents_avx2, exponents_neon, exponents_portable;

/*
 * The codes of one level, with 0xff for the escape. A vector can look up only 16 entries, so it finds a
 * symbol by its low four bits. Of the symbols that agree in those, only the first gets its code, and the
 * others escape.
 */
struct code_tables {
    uint8_t code_by_symbol[256];
    uint8_t code_by_low_bits[TABLE_SIZE], symbol_by_low_bits[TABLE_SIZE];
};

void code_tables_fill(struct code_tables *tables, const struct code_level *level);

/*
 * Entry [0][m] lists the positions of the set bits of m, one in each byte, and [1][m] adds 8 to each. A spare
 * entry lets a vector of 16 bytes be loaded from any of them. exponent_path() fills it.
 */
extern uint64_t set_bit_positions[2][257];

/* AMD's processors run faster if the next block goes straight to the first-level cache. exponent_path() sets
 * it. */
extern bool prefetch_to_first_level;

static inline uint64_t load_word(const uint8_t *from)
{
    uint64_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

#endif
