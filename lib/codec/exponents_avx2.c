/*
 * The AVX2 path. It avoids pext and pdep, which are slow before Zen 3. exponents_loops.h says what each
 * function must do.
 */
#include "codec/exponents_path.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,bmi,bmi2,popcnt")))
typedef uint8_t vector __attribute__((vector_size(32)));

/* The two halves of a product with a power of two are the two shifts that a rotation needs. */
static INLINE vector rotate(vector bytes, size_t width, unsigned bits)
{
    __m256i v = (__m256i)bytes, factor = _mm256_set1_epi16((short)(1 << -bits % 16));
    if (width == 2)
        return (vector)(_mm256_mullo_epi16(v, factor) | _mm256_mulhi_epu16(v, factor));
    return (vector)(_mm256_srlv_epi32(v, _mm256_set1_epi32((int)bits)) |
                    _mm256_sllv_epi32(v, _mm256_set1_epi32(32 - (int)bits)));
}

static INLINE vector blend(vector mask, vector a, vector b)
{
    return b ^ ((a ^ b) & mask);
}

static INLINE vector symbols_of(const uint8_t *table, vector codes)
{
    return (vector)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                       (__m256i)codes);
}

static INLINE vector codes_of(const struct code_tables *tables, vector symbols)
{
    vector low_bits = symbols & (TABLE_SIZE - 1);
    return symbols_of(tables->code_by_low_bits, low_bits) |
           (vector)(symbols_of(tables->symbol_by_low_bits, low_bits) != symbols);
}

static INLINE uint64_t get_plane(const vector group[], unsigned bit)
{
    uint32_t low = (uint32_t)_mm256_movemask_epi8(_mm256_slli_epi16((__m256i)group[0], 7 - (int)bit));
    uint32_t high = (uint32_t)_mm256_movemask_epi8(_mm256_slli_epi16((__m256i)group[1], 7 - (int)bit));
    return (uint64_t)high << 32 | low;
}

static INLINE void add_plane(vector group[], unsigned bit, const uint8_t *from)
{
    const long long ones = 0x0101010101010101;
    __m256i plane = _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)from));
    vector own_bit = (vector)_mm256_set1_epi64x((long long)0x8040201008040201);
    UNROLLED for (long long i = 0; i < 2; i++)
    {
        __m256i own_byte =
            _mm256_setr_epi64x(4 * i * ones, (4 * i + 1) * ones, (4 * i + 2) * ones, (4 * i + 3) * ones);
        __m256i set = (__m256i)((vector)_mm256_shuffle_epi8(plane, own_byte) & own_bit);
        group[i] |= (vector)_mm256_cmpeq_epi8(set, (__m256i)own_bit) & (uint8_t)(1 << bit);
    }
}

static INLINE void compact(const vector group[], uint64_t mask, uint8_t *to)
{
    UNROLLED for (size_t i = 0; i < 8; i++)
    {
        __m256i v = (__m256i)group[i / 4];
        __m128i half = i & 2 ? _mm256_extracti128_si256(v, 1) : _mm256_castsi256_si128(v);
        uint64_t eight = mask >> 8 * i & 0xff;
        __m128i positions = _mm_loadu_si128((const void *)&set_bit_positions[i % 2][eight]);
        _mm_storel_epi64((void *)to, _mm_shuffle_epi8(half, positions));
        to += __builtin_popcountll(eight);
    }
}

/* In each half of a vector, a running sum of the hits, which are -1, gives each its position in `from`. */
static INLINE void expand(vector group[], uint64_t mask, const vector hits[], const uint8_t *from)
{
    UNROLLED for (size_t i = 0; i < 2; i++)
    {
        __m256i sums = (__m256i)hits[i];
        sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 1));
        sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 2));
        sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 4));
        sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 8));
        uint32_t bits = (uint32_t)(mask >> 32 * i);
        const uint8_t *second = from + __builtin_popcount(bits << 16);
        __m256i bytes = _mm256_loadu2_m128i((const void *)second, (const void *)from);
        /* An index with its top bit set looks up 0. */
        group[i] |= (vector)_mm256_shuffle_epi8(bytes, ~(sums & (__m256i)hits[i]));
        from += __builtin_popcount(bits);
    }
}

static INLINE void stream(uint8_t *to, vector bytes)
{
    _mm256_stream_si256((void *)to, (__m256i)bytes);
}

#define end_streams _mm_sfence

#include "codec/checksum_avx2.h"
#include "codec/exponents_loops.h"

static bool is_supported(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
}

const struct exponent_path exponents_avx2 = {"AVX2", is_supported, encode_blocks, decode_blocks};
#endif
