/* A CRC32C that a hot loop extends by a line at a time, in portable C. Define TARGET first. */
#ifndef CODEC_CHECKSUM_PORTABLE_H
#define CODEC_CHECKSUM_PORTABLE_H

#include "codec/exponents_path.h"

typedef uint32_t checksum;
#define checksum_begin(crc) (crc)
#define checksum_add(sum, line) crc32c(sum, line, LINE)
#define checksum_add_two(sum, lines) crc32c(sum, lines, (size_t)2 * LINE)
#define checksum_end(sum) (sum)

#endif
