/* CRC-64/XZ, which compares replicas. The 32 bits of a chunk's checksum would be too few for that. */
#ifndef CODEC_CRC64_H
#define CODEC_CRC64_H

#include <stddef.h>
#include <stdint.h>

/* Extends the checksum `crc` over more bytes. Pass 0 to start a new one. */
uint64_t crc64(uint64_t crc, const void *data, size_t size);
/* Given the checksums of two byte strings, returns the checksum of their concatenation. */
uint64_t crc64_join(uint64_t first, uint64_t second, uint64_t second_size);

#endif
