/* The path for Ice Lake, Zen 4 and later. exponents_loops.h says what each function must do. */
#include "codec/exponents_path.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512bw,avx512vbmi,avx512vbmi2,vpclmulqdq,pclmul,popcnt")))
typedef uint8_t vector __attribute__((vector_size(64)));

static INLINE vector rotate(vector v, size_t width, unsigned bits)
{
    return (vector)(width == 2 ? _mm512_shrdv_epi16((__m512i)v, (__m512i)v, _mm512_set1_epi16((short)bits))
                               : _mm512_rorv_epi32((__m512i)v, _mm512_set1_epi32((int)bits)));
}

static INLINE vector blend(vector mask, vector a, vector b)
{
    return (vector)_mm512_ternarylogic_epi64((__m512i)a, (__m512i)b, (__m512i)mask, 0xe4);
}

static INLINE __m512i load_table(const uint8_t *table)
{
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
}

static INLINE vector symbols_of(const uint8_t *table, vector codes)
{
    return (vector)_mm512_shuffle_epi8(load_table(table), (__m512i)codes);
}

static INLINE __mmask64 unlisted(const struct code_tables *tables, vector symbols)
{
    return _mm512_cmpneq_epi8_mask(
        (__m512i)symbols, (__m512i)symbols_of(tables->symbol_by_low_bits, symbols & (TABLE_SIZE - 1)));
}

#define escapes_of(tables, symbols, codes) unlisted(tables, (symbols)[0])

static INLINE vector codes_of(const struct code_tables *tables, vector symbols)
{
    return (vector)_mm512_mask_mov_epi8(
        (__m512i)symbols_of(tables->code_by_low_bits, symbols & (TABLE_SIZE - 1)), unlisted(tables, symbols),
        _mm512_set1_epi8(-1));
}

static INLINE uint64_t get_plane(const vector group[], unsigned bit)
{
    return _mm512_test_epi8_mask((__m512i)group[0], _mm512_set1_epi8((char)(1 << bit)));
}

static INLINE void add_plane(vector group[], unsigned bit, const uint8_t *from)
{
    __m512i v = (__m512i)group[0];
    group[0] = (vector)_mm512_mask_add_epi8(v, load_word(from), v, _mm512_set1_epi8((char)(1 << bit)));
}

/* Zen 4 takes over a hundred cycles for the form of this instruction that writes to memory. */
static INLINE void compact(const vector group[], uint64_t mask, uint8_t *to)
{
    _mm512_storeu_si512(to, _mm512_mask_compress_epi8((__m512i)group[0], mask, (__m512i)group[0]));
}

static INLINE void expand(vector group[], uint64_t mask, const vector hits[], const uint8_t *from)
{
    (void)hits;
    group[0] = (vector)_mm512_mask_expand_epi8((__m512i)group[0], mask, _mm512_loadu_si512(from));
}

static INLINE void stream(uint8_t *to, vector bytes)
{
    _mm512_stream_si512((void *)to, (__m512i)bytes);
}

#define end_streams _mm_sfence

#define HOLD(bytes) __asm__("" : "+v"(bytes))

#include "codec/checksum_avx512.h"
#include "codec/exponents_loops.h"

static bool is_supported(void)
{
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi") &&
           __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("vpclmulqdq");
}

const struct exponent_path exponents_avx512 = {"AVX-512", is_supported, encode_blocks, decode_blocks};
#endif
