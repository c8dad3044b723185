/* CRC32C (Castagnoli), as S3 and iSCSI define it. */
#ifndef CODEC_CRC32C_H
#define CODEC_CRC32C_H

#include <stddef.h>
#include <stdint.h>

/* Extends the checksum `crc` over more bytes. Pass 0 to start a new one. */
uint32_t crc32c(uint32_t crc, const void *data, size_t size);
/* Equals crc32c(0, data, size), but is faster when the bytes are not in the processor's cache. */
uint32_t crc32c_uncached(const void *data, size_t size);
/* Given the checksums of two byte strings, returns the checksum of their concatenation. */
uint32_t crc32c_join(uint32_t first, uint32_t second, uint64_t second_size);
/* Returns the four bytes for which crc32c(UINT32_MAX, bytes, 4) is `crc`. */
uint32_t crc32c_preimage(uint32_t crc);

#endif
