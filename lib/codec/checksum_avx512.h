/* A CRC32C that a hot loop extends by a line at a time, with AVX-512. Define TARGET first. */
#ifndef CODEC_CHECKSUM_AVX512_H
#define CODEC_CHECKSUM_AVX512_H

#include <immintrin.h>

#include "codec/exponents_path.h"

/* These 64 bytes leave the same remainder, modulo the CRC's polynomial, as all the bytes so far. */
typedef __m512i checksum;

static INLINE checksum checksum_begin(uint32_t crc)
{
    return _mm512_maskz_set1_epi32(1 << 15, (int)crc32c_preimage(crc));
}

/*
 * The factors are x^544 and x^480 modulo the polynomial, which move the halves of each lane on by 64 bytes.
 */
static INLINE checksum checksum_add(checksum sum, const uint8_t *line)
{
    __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(0x9e4addf8, 0x740eef02));
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(sum, factors, 0x00),
                                     _mm512_clmulepi64_epi128(sum, factors, 0x11), _mm512_loadu_si512(line),
                                     0x96 /* the exclusive or of all three */);
}

/* This waits for `sum` only once. Its factors are x^1056 and x^992, which move it on by two lines. */
static INLINE checksum checksum_add_two(checksum sum, const uint8_t *lines)
{
    __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(0x0d3b6092, 0x6992cea2));
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(sum, factors, 0x00),
                                     _mm512_clmulepi64_epi128(sum, factors, 0x11),
                                     checksum_add(_mm512_loadu_si512(lines), lines + LINE), 0x96);
}

static INLINE uint32_t checksum_end(checksum sum)
{
    return crc32c(UINT32_MAX, &sum, sizeof sum);
}

#endif
