/* Differences with AVX2. delta_loops.h says what each function must do. */
#include "codec/delta_path.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,bmi,bmi2,lzcnt,popcnt")))
#define deposit _pdep_u64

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

#include "codec/checksum_avx2.h"
#include "codec/delta_loops.h"

/* pdep takes hundreds of cycles before Zen 3. */
static bool is_supported(void)
{
    return exponents_avx2.is_supported() && !__builtin_cpu_is("amdfam15h") && !__builtin_cpu_is("amdfam17h");
}

const struct delta_path delta_avx2 = {is_supported, encode, apply};
#endif
