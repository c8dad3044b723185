/* Differences with AVX2. delta_loops.h says what each function must do. */
#include "codec/delta_path.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,bmi,bmi2,lzcnt,popcnt")))
#define nth_bit(bits, n) _tzcnt_u64(_pdep_u64(UINT64_C(1) << (n), bits))

static INLINE __m256i load(const uint8_t *from, size_t i)
{
    return _mm256_loadu_si256((const void *)(from + 32 * i));
}

/* Gives a byte for each of 32 elements, which must be within the range of signed bytes. */
static INLINE __m256i narrow(const __m256i *v, size_t width)
{
    if (width == 1)
        return v[0];
    if (width == 2)
        return _mm256_permute4x64_epi64(_mm256_packs_epi16(v[0], v[1]), 0xd8);
    return _mm256_permutevar8x32_epi32(
        _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3])),
        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

static INLINE uint64_t mask_of(__m256i low, __m256i high)
{
    return (uint64_t)(uint32_t)_mm256_movemask_epi8(high) << 32 | (uint32_t)_mm256_movemask_epi8(low);
}

static INLINE uint64_t differing(const uint8_t *a, const uint8_t *b, size_t width)
{
    __m256i same[2 * WIDTH_MAX];
    UNROLLED for (size_t i = 0; i < 2 * width; i++)
    {
        __m256i x = load(a, i), y = load(b, i);
        same[i] = width == 1   ? _mm256_cmpeq_epi8(x, y)
                  : width == 2 ? _mm256_cmpeq_epi16(x, y)
                               : _mm256_cmpeq_epi32(x, y);
    }
    return ~mask_of(narrow(same, width), narrow(same + width, width));
}

/* AVX2 compares only signed bytes, so keys and limits have their top bit flipped. */
static INLINE void find_above(const uint8_t *group, size_t width, const uint8_t *limits, uint64_t *masks)
{
    __m256i keys[2 * WIDTH_MAX], flip = _mm256_set1_epi8(-128);
    UNROLLED for (size_t i = 0; i < 2 * width; i++)
    {
        __m256i v = load(group, i);
        keys[i] = width == 1   ? _mm256_add_epi8(v, v)
                  : width == 2 ? _mm256_srai_epi16(_mm256_add_epi16(v, v), 8)
                               : _mm256_srai_epi32(_mm256_add_epi32(v, v), 24);
    }
    __m256i low = narrow(keys, width) ^ flip, high = narrow(keys + width, width) ^ flip;
    UNROLLED for (size_t c = 0; c < CLASSES - 1; c++)
    {
        __m256i limit = _mm256_set1_epi8((char)limits[c]) ^ flip;
        masks[c] = mask_of(_mm256_cmpgt_epi8(low, limit), _mm256_cmpgt_epi8(high, limit));
    }
}

/* Four at a time make the loop's branch easier to predict. */
static INLINE void list_bits(uint64_t bits, uint32_t first, uint32_t *to)
{
    do {
        UNROLLED for (size_t i = 0; i < 4; i++)
        {
            *to++ = first + (uint32_t)_tzcnt_u64(bits);
            bits &= bits - 1;
        }
    } while (bits);
}

typedef uint32_t lanes __attribute__((vector_size(32)));

static INLINE lanes words_at(const uint8_t *from, lanes places)
{
    __m256i window = load(from + places[0] / 8, 0);
    places -= places[0] & ~7U;
    __m256i low = _mm256_permutevar8x32_epi32(window, (__m256i)(places / 32));
    __m256i high = _mm256_permutevar8x32_epi32(window, (__m256i)(places / 32 + 1));
    return (lanes)(_mm256_srlv_epi32(low, (__m256i)(places % 32)) |
                   _mm256_sllv_epi32(high, (__m256i)(32 - places % 32)));
}

static INLINE size_t group_of(const uint16_t *before, uint16_t rank)
{
    __m256i later[4];
    UNROLLED for (size_t i = 0; i < 4; i++) later[i] =
        _mm256_cmpgt_epi16(load((const uint8_t *)before, i), _mm256_set1_epi16((short)rank));
    uint64_t mask = mask_of(_mm256_packs_epi16(later[0], later[1]), _mm256_packs_epi16(later[2], later[3]));
    return READ_GROUPS - 1 - (size_t)__builtin_popcountll(mask);
}

#include "codec/checksum_avx2.h"
#include "codec/delta_tally.h"

#include "codec/delta_loops.h"

/* pdep takes hundreds of cycles before Zen 3. */
static bool is_supported(void)
{
    return exponents_avx2.is_supported() && !__builtin_cpu_is("amdfam15h") && !__builtin_cpu_is("amdfam17h");
}

const struct delta_path delta_avx2 = {is_supported, encode, apply};
#endif
