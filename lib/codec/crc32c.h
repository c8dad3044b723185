/* CRC32C (Castagnoli), as S3 and iSCSI define it. */
#ifndef CODEC_CRC32C_H
#define CODEC_CRC32C_H

#include <stddef.h>
#include <stdint.h>

/* Continues `crc`, which is 0 for no bytes. */
uint32_t crc32c(uint32_t crc, const void *data, size_t size);
/* The same as crc32c from 0, and faster for bytes that are in no cache. */
uint32_t crc32c_uncached(const void *data, size_t size);
/* The checksum of two runs of bytes end to end, from each one's own. */
uint32_t crc32c_join(uint32_t first, uint32_t second, uint64_t second_size);

#endif
