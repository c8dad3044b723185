/* CRC-64/XZ, for telling copies apart where the 32 bits of a chunk's checksum would be too few. */
#ifndef CODEC_CRC64_H
#define CODEC_CRC64_H

#include <stddef.h>
#include <stdint.h>

/* Continues `crc`, which is 0 for no bytes. */
uint64_t crc64(uint64_t crc, const void *data, size_t size);
/* The checksum of two runs of bytes end to end, from each one's own. */
uint64_t crc64_join(uint64_t first, uint64_t second, uint64_t second_size);

#endif
