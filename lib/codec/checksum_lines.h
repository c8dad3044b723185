/* Extends a CRC32C by a constant number of lines. Define a path's checksum_add and checksum_add_two first. */
#ifndef CODEC_CHECKSUM_LINES_H
#define CODEC_CHECKSUM_LINES_H

static INLINE checksum checksum_lines(checksum sum, const uint8_t *lines, size_t count)
{
    UNROLLED for (size_t i = 0; i + 1 < count; i += 2) sum = checksum_add_two(sum, lines + i * LINE);
    return count % 2 ? checksum_add(sum, lines + (count - 1) * LINE) : sum;
}

#endif
