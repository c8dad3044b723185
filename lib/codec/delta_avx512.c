/* Differences on Ice Lake, Zen 4 and later. delta_loops.h says what each function must do. */
#include "codec/delta_path.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET                                                                                               \
    __attribute__((target("avx512bw,avx512cd,avx512vl,avx512vpopcntdq,avx512vbmi,avx512vbmi2,vpclmulqdq,"    \
                          "pclmul,bmi,bmi2,lzcnt,popcnt")))
#define nth_bit(bits, n) _tzcnt_u64(_pdep_u64(UINT64_C(1) << (n), bits))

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

typedef uint32_t lanes __attribute__((vector_size(64)));

static INLINE lanes words_at(const uint8_t *from, lanes places)
{
    __m512i window = row(from + places[0] / 8, 0);
    places -= places[0] & ~7U;
    return (lanes)_mm512_shrdv_epi32(_mm512_permutexvar_epi32((__m512i)(places / 32), window),
                                     _mm512_permutexvar_epi32((__m512i)(places / 32 + 1), window),
                                     (__m512i)places);
}

typedef uint16_t halves __attribute__((vector_size(64)));
static const halves ascending_halves = {EIGHT_FROM(0), EIGHT_FROM(8), EIGHT_FROM(16), EIGHT_FROM(24)};

struct tally {
    __m512i before[2];
    uint32_t total;
};

/* Gives the numbers of set bits in 16 masks, twice over. */
static INLINE __m512i count_members(const uint64_t *masks)
{
    return _mm512_permutex2var_epi16(_mm512_popcnt_epi64(_mm512_loadu_si512(masks)),
                                     (__m512i)(ascending_halves * 4),
                                     _mm512_popcnt_epi64(_mm512_loadu_si512(masks + 8)));
}

/* Gives the sum up to and including each number, first within each four and then across them. */
static INLINE halves running_sums(halves numbers)
{
    numbers += (halves)_mm512_slli_epi64((__m512i)numbers, 16);
    numbers += (halves)_mm512_slli_epi64((__m512i)numbers, 32);
    __m512i zero = _mm512_setzero_si512();
    __m512i fours = _mm512_permutexvar_epi16((__m512i)(ascending_halves | 3), (__m512i)numbers);
    __m512i earlier = _mm512_alignr_epi64(fours, zero, 7);
    earlier = _mm512_add_epi16(earlier, _mm512_alignr_epi64(earlier, zero, 7));
    earlier = _mm512_add_epi16(earlier, _mm512_alignr_epi64(earlier, zero, 6));
    earlier = _mm512_add_epi16(earlier, _mm512_alignr_epi64(earlier, zero, 4));
    return numbers + (halves)earlier;
}

static INLINE struct tally tally_of(const uint64_t *masks)
{
    struct tally tally;
    halves total = {0};
    UNROLLED for (size_t i = 0; i < 2; i++, masks += 32)
    {
        halves counts =
            (halves)_mm512_mask_blend_epi64(0xf0, count_members(masks), count_members(masks + 16));
        halves sums = running_sums(counts) + total;
        tally.before[i] = (__m512i)(sums - counts);
        total = (halves)_mm512_permutexvar_epi16(_mm512_set1_epi16(31), (__m512i)sums);
    }
    tally.total = total[0];
    return tally;
}

static INLINE __m256i ranks_in_strip(const uint32_t *ranks, uint32_t passed)
{
    return _mm512_cvtusepi32_epi16((__m512i)((lanes)_mm512_loadu_si512(ranks) - passed));
}

/* This is a binary search for all the ranks at once. */
static INLINE size_t locate(const struct tally *tally, const uint32_t *ranks, uint32_t passed, uint16_t first,
                            uint16_t *spots)
{
    __m512i wanted = _mm512_inserti64x4(_mm512_castsi256_si512(ranks_in_strip(ranks, passed)),
                                        ranks_in_strip(ranks + 16, passed), 1);
    __m512i groups = _mm512_setzero_si512();
    UNROLLED for (short step = READ_GROUPS / 2; step; step /= 2)
    {
        __m512i later = groups | _mm512_set1_epi16(step);
        __m512i before = _mm512_permutex2var_epi16(tally->before[0], later, tally->before[1]);
        groups = _mm512_mask_mov_epi16(groups, _mm512_cmple_epu16_mask(before, wanted), later);
    }
    halves before = (halves)_mm512_permutex2var_epi16(tally->before[0], groups, tally->before[1]);
    _mm512_storeu_si512(spots, (__m512i)(first + (halves)groups * GROUP_ELEMENTS + (halves)wanted - before));
    return (size_t)__builtin_popcount(
        _mm512_cmplt_epu16_mask(wanted, _mm512_set1_epi16((short)tally->total)));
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
