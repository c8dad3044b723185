/* A CRC32C that a hot loop extends by a line at a time, with SSE 4.2. Define TARGET first. */
#ifndef CODEC_CHECKSUM_AVX2_H
#define CODEC_CHECKSUM_AVX2_H

#include <immintrin.h>

#include "codec/exponents_path.h"

typedef uint64_t checksum;
#define checksum_begin(crc) ((uint32_t) ~(crc))
#define checksum_add_two(sum, lines) checksum_add(checksum_add(sum, lines), (lines) + LINE)
#define checksum_end(sum) (~(uint32_t)(sum))

static INLINE checksum checksum_add(checksum sum, const uint8_t *line)
{
    UNROLLED for (size_t at = 0; at < LINE; at += 8) sum = _mm_crc32_u64(sum, load_word(line + at));
    return sum;
}

#endif
