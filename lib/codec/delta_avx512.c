/* Differences on Ice Lake, Zen 4 and later. delta_loops.h says what each function must do. */
#include "codec/delta_path.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET                                                                                               \
    __attribute__((target("avx512bw,avx512cd,avx512vl,avx512vpopcntdq,avx512vbmi,avx512vbmi2,vpclmulqdq,"    \
                          "pclmul,bmi,bmi2,lzcnt,popcnt")))
#define deposit _pdep_u64

typedef uint8_t bytes __attribute__((vector_size(64)));
#define EIGHT_FROM(n) n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7
static const bytes ascending = {EIGHT_FROM(0),  EIGHT_FROM(8),  EIGHT_FROM(16), EIGHT_FROM(24),
                                EIGHT_FROM(32), EIGHT_FROM(40), EIGHT_FROM(48), EIGHT_FROM(56)};

static INLINE __m512i row(const uint8_t *group, size_t i)
{
    return _mm512_loadu_si512(group + i * LINE);
}

static INLINE uint64_t differing(const uint8_t *a, const uint8_t *b, size_t width)
{
    if (width == 1)
        return _mm512_cmpneq_epi8_mask(row(a, 0), row(b, 0));
    if (width == 2)
        return _mm512_kunpackd(_mm512_cmpneq_epi16_mask(row(a, 1), row(b, 1)),
                               _mm512_cmpneq_epi16_mask(row(a, 0), row(b, 0)));
    uint64_t mask = 0;
    UNROLLED for (size_t i = 0; i < 4; i++) mask |= (uint64_t)_mm512_cmpneq_epi32_mask(row(a, i), row(b, i))
                                                    << 16 * i;
    return mask;
}

/* Gives the keys of rows i and i + 1, over and over. */
static INLINE __m512i keys_of(const uint8_t *group, size_t i, size_t width)
{
    __m512i tops = (__m512i)(ascending * (uint8_t)width + (uint8_t)(width - 1));
    return _mm512_permutex2var_epi8(_mm512_slli_epi16(row(group, i), 1), tops,
                                    _mm512_slli_epi16(row(group, i + 1), 1));
}

static INLINE void find_above(const uint8_t *group, size_t width, const uint8_t *limits, uint64_t *masks)
{
    __m512i keys = width == 1   ? _mm512_add_epi8(row(group, 0), row(group, 0))
                   : width == 2 ? keys_of(group, 0, 2)
                                : _mm512_mask_blend_epi64(0xf0, keys_of(group, 0, 4), keys_of(group, 2, 4));
    UNROLLED for (size_t c = 0; c < CLASSES - 1; c++) masks[c] =
        _mm512_cmpgt_epu8_mask(keys, _mm512_set1_epi8((char)limits[c]));
}

static INLINE void list_bits(uint64_t bits, uint32_t first, uint32_t *to)
{
    __m512i places = _mm512_mask_compress_epi8((__m512i)ascending, bits, (__m512i)ascending);
    for (int left = __builtin_popcountll(bits);; to += 16) {
        _mm512_storeu_si512(to, _mm512_add_epi32(_mm512_cvtepu8_epi32(_mm512_castsi512_si128(places)),
                                                 _mm512_set1_epi32((int)first)));
        if ((left -= 16) <= 0)
            return;
        places = _mm512_alignr_epi32(places, places, 4);
    }
}

#include "codec/checksum_avx512.h"
#include "codec/delta_loops.h"

static bool is_supported(void)
{
    return exponents_avx512.is_supported() && __builtin_cpu_supports("avx512vpopcntdq") &&
           __builtin_cpu_supports("bmi2");
}

const struct delta_path delta_avx512 = {is_supported, encode, apply};
#endif
