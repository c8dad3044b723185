/*
 * The AVX2 path handles elements of two and four bytes. A split separates even bytes from odd ones, once for
 * two planes and twice for four, and a join interleaves them again. Both are limited by memory.
 */
#include "codec/shuffle.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
/* `width` is a constant wherever these are inlined, so their vectors stay in registers. */
#define INLINE_AVX2 inline __attribute__((always_inline)) AVX2
#define STEP sizeof(__m256i)
/* The processor's own prefetcher stops at the end of each page. */
#define FETCH_AHEAD(at) __builtin_prefetch((const void *)((uintptr_t)(at) + 4096), 0, 2)

static INLINE_AVX2 __m256i rotate_left(size_t width, __m256i v, int bits)
{
    return width == 2 ? _mm256_slli_epi16(v, bits) | _mm256_srli_epi16(v, 16 - bits)
                      : _mm256_slli_epi32(v, bits) | _mm256_srli_epi32(v, 32 - bits);
}

static INLINE_AVX2 void deinterleave(__m256i *a, __m256i *b)
{
    __m256i low = _mm256_set1_epi16(0xff);
    __m256i even = _mm256_packus_epi16(*a & low, *b & low);
    __m256i odd = _mm256_packus_epi16(_mm256_srli_epi16(*a, 8), _mm256_srli_epi16(*b, 8));
    *a = _mm256_permute4x64_epi64(even, 0xd8);
    *b = _mm256_permute4x64_epi64(odd, 0xd8);
}

static INLINE_AVX2 void interleave(__m256i *a, __m256i *b)
{
    __m256i low = _mm256_unpacklo_epi8(*a, *b), high = _mm256_unpackhi_epi8(*a, *b);
    *a = _mm256_permute2x128_si256(low, high, 0x20);
    *b = _mm256_permute2x128_si256(low, high, 0x31);
}

static INLINE_AVX2 size_t split(size_t width, const uint8_t *raw, size_t count, uint8_t *const planes[])
{
    size_t done = 0;
    for (; count - done >= STEP; done += STEP) {
        __m256i v[4];
#pragma GCC unroll 4
        for (size_t p = 0; p < width; p++, raw += STEP) {
            FETCH_AHEAD(raw);
            v[p] = rotate_left(width, _mm256_loadu_si256((const void *)raw), 1);
        }
        deinterleave(&v[0], &v[1]);
        if (width == 4) {
            deinterleave(&v[2], &v[3]);
            deinterleave(&v[0], &v[2]);
            deinterleave(&v[1], &v[3]);
        }
#pragma GCC unroll 4
        for (size_t p = 0; p < width; p++)
            _mm256_storeu_si256((void *)(planes[p] + done), v[p]);
    }
    return done;
}

static INLINE_AVX2 size_t join(size_t width, const uint8_t *const planes[], size_t count, uint8_t *raw)
{
    size_t done = 0;
    for (; count - done >= STEP; done += STEP) {
        __m256i v[4];
#pragma GCC unroll 4
        for (size_t p = 0; p < width; p++) {
            FETCH_AHEAD(planes[p] + done);
            v[p] = _mm256_loadu_si256((const void *)(planes[p] + done));
        }
        if (width == 4) {
            interleave(&v[1], &v[3]);
            interleave(&v[0], &v[2]);
            interleave(&v[2], &v[3]);
        }
        interleave(&v[0], &v[1]);
#pragma GCC unroll 4
        for (size_t p = 0; p < width; p++, raw += STEP) {
            FETCH_AHEAD(raw);
            _mm256_storeu_si256((void *)raw, rotate_left(width, v[p], 8 * (int)width - 1));
        }
    }
    return done;
}

AVX2 size_t shuffle_split_avx2(size_t width, const uint8_t *raw, size_t count, uint8_t *const planes[])
{
    return width == 2 ? split(2, raw, count, planes) : width == 4 ? split(4, raw, count, planes) : 0;
}

AVX2 size_t shuffle_join_avx2(size_t width, const uint8_t *const planes[], size_t count, uint8_t *raw)
{
    return width == 2 ? join(2, planes, count, raw) : width == 4 ? join(4, planes, count, raw) : 0;
}
#endif
