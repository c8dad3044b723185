/*
 * Elements of two and four bytes with AVX2 and AVX-512. Both split by dealing two vectors into their even and
 * odd bytes, once for two planes and twice for four, and join by weaving them back.
 */
#include "codec/shuffle.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi")))

typedef uint16_t avx2_16 __attribute__((vector_size(32)));
typedef uint32_t avx2_32 __attribute__((vector_size(32)));
typedef uint16_t avx512_16 __attribute__((vector_size(64)));
typedef uint32_t avx512_32 __attribute__((vector_size(64)));

static inline AVX2 void avx2_deal(__m256i *a, __m256i *b)
{
    __m256i low = _mm256_set1_epi16(0xff);
    __m256i even = _mm256_packus_epi16(*a & low, *b & low);
    __m256i odd = _mm256_packus_epi16(_mm256_srli_epi16(*a, 8), _mm256_srli_epi16(*b, 8));
    *a = _mm256_permute4x64_epi64(even, 0xd8);
    *b = _mm256_permute4x64_epi64(odd, 0xd8);
}

static inline AVX2 void avx2_weave(__m256i *a, __m256i *b)
{
    __m256i low = _mm256_unpacklo_epi8(*a, *b), high = _mm256_unpackhi_epi8(*a, *b);
    *a = _mm256_permute2x128_si256(low, high, 0x20);
    *b = _mm256_permute2x128_si256(low, high, 0x31);
}

#define EIGHT(f, i) f(i), f(i + 1), f(i + 2), f(i + 3), f(i + 4), f(i + 5), f(i + 6), f(i + 7)
#define THIRTY_TWO(f, i) EIGHT(f, i), EIGHT(f, i + 8), EIGHT(f, i + 16), EIGHT(f, i + 24)
#define EVEN(i) 2 * (i)
#define WOVEN(i) (i), (i) + 64

/* Picks bytes from a and b end to end: for a by `order`, and for b `step` further on. */
static inline AVX512 void avx512_pick(__m512i *a, __m512i *b, const uint8_t order[64], char step)
{
    __m512i first = _mm512_loadu_si512(order), second = _mm512_add_epi8(first, _mm512_set1_epi8(step));
    first = _mm512_permutex2var_epi8(*a, first, *b);
    *b = _mm512_permutex2var_epi8(*a, second, *b);
    *a = first;
}

static inline AVX512 void avx512_deal(__m512i *a, __m512i *b)
{
    static const uint8_t order[64] = {THIRTY_TWO(EVEN, 0), THIRTY_TWO(EVEN, 32)};
    avx512_pick(a, b, order, 1);
}

static inline AVX512 void avx512_weave(__m512i *a, __m512i *b)
{
    static const uint8_t order[64] = {THIRTY_TWO(WOVEN, 0)};
    avx512_pick(a, b, order, 32);
}

#define ROTATED(vector, lanes, left, right) ((lanes)(vector) << (left) | (lanes)(vector) >> (right))
#define UNROLLED _Pragma("GCC unroll 4")

/* `width` is a constant wherever these are inlined, so their vectors stay in registers. */
#define DEFINE_SHUFFLES(isa, TARGET, vector)                                                                 \
    static inline __attribute__((always_inline))                                                             \
    TARGET size_t isa##_split_by(size_t width, const uint8_t *raw, size_t count, uint8_t *const planes[])    \
    {                                                                                                        \
        size_t done = 0;                                                                                     \
        for (; count - done >= sizeof(vector); done += sizeof(vector)) {                                     \
            vector v[4];                                                                                     \
            UNROLLED for (size_t p = 0; p < width; p++)                                                      \
            {                                                                                                \
                vector in = *(const vector##_u *)(raw + done * width + p * sizeof in);                       \
                v[p] = width == 2 ? (vector)ROTATED(in, isa##_16, 1, 15)                                     \
                                  : (vector)ROTATED(in, isa##_32, 1, 31);                                    \
            }                                                                                                \
            isa##_deal(&v[0], &v[1]);                                                                        \
            if (width == 4) {                                                                                \
                isa##_deal(&v[2], &v[3]);                                                                    \
                isa##_deal(&v[0], &v[2]);                                                                    \
                isa##_deal(&v[1], &v[3]);                                                                    \
            }                                                                                                \
            UNROLLED for (size_t p = 0; p < width; p++) * (vector##_u *)(planes[p] + done) = v[p];           \
        }                                                                                                    \
        return done;                                                                                         \
    }                                                                                                        \
    static inline __attribute__((always_inline))                                                             \
    TARGET size_t isa##_join_by(size_t width, const uint8_t *const planes[], size_t count, uint8_t *raw)     \
    {                                                                                                        \
        size_t done = 0;                                                                                     \
        for (; count - done >= sizeof(vector); done += sizeof(vector)) {                                     \
            vector v[4];                                                                                     \
            UNROLLED for (size_t p = 0; p < width; p++) v[p] = *(const vector##_u *)(planes[p] + done);      \
            if (width == 4) {                                                                                \
                isa##_weave(&v[1], &v[3]);                                                                   \
                isa##_weave(&v[0], &v[2]);                                                                   \
                isa##_weave(&v[2], &v[3]);                                                                   \
            }                                                                                                \
            isa##_weave(&v[0], &v[1]);                                                                       \
            UNROLLED for (size_t p = 0; p < width; p++)                                                      \
            {                                                                                                \
                *(vector##_u *)(raw + done * width + p * sizeof(vector)) =                                   \
                    width == 2 ? (vector)ROTATED(v[p], isa##_16, 15, 1)                                      \
                               : (vector)ROTATED(v[p], isa##_32, 31, 1);                                     \
            }                                                                                                \
        }                                                                                                    \
        return done;                                                                                         \
    }                                                                                                        \
    static TARGET size_t isa##_split(size_t width, const uint8_t *raw, size_t count,                         \
                                     uint8_t *const planes[])                                                \
    {                                                                                                        \
        return width == 2 ? isa##_split_by(2, raw, count, planes) : isa##_split_by(4, raw, count, planes);   \
    }                                                                                                        \
    static TARGET size_t isa##_join(size_t width, const uint8_t *const planes[], size_t count, uint8_t *raw) \
    {                                                                                                        \
        return width == 2 ? isa##_join_by(2, planes, count, raw) : isa##_join_by(4, planes, count, raw);     \
    }

DEFINE_SHUFFLES(avx2, AVX2, __m256i)
DEFINE_SHUFFLES(avx512, AVX512, __m512i)

size_t shuffle_split_x86(enum shuffle_path path, size_t width, const uint8_t *raw, size_t count,
                         uint8_t *const planes[])
{
    if (path == SHUFFLE_PORTABLE || width > 4)
        return 0;
    return (path == SHUFFLE_AVX2 ? avx2_split : avx512_split)(width, raw, count, planes);
}

size_t shuffle_join_x86(enum shuffle_path path, size_t width, const uint8_t *const planes[], size_t count,
                        uint8_t *raw)
{
    if (path == SHUFFLE_PORTABLE || width > 4)
        return 0;
    return (path == SHUFFLE_AVX2 ? avx2_join : avx512_join)(width, planes, count, raw);
}
#endif
