/*
 * A difference turns a chunk's previous raw bytes, its base, into its new ones. It is small where few
 * elements changed. docs/codecs.md specifies the stored bytes.
 */
#ifndef CODEC_DELTA_H
#define CODEC_DELTA_H

#include "codec/codec.h"

/* True if chunks of this dtype can be stored as differences: floats of 1, 2 or 4 bytes. */
bool delta_suits(s3ckpt_dtype dtype);

/*
 * Writes the difference from `base` to `raw`, which are 1 to CHUNK_MAX bytes of whole elements, and returns
 * its size and the checksum of `raw`. `to` has room for size / 2 bytes, and may overlap either input. It
 * returns 0 and writes nothing if the dtype does not suit, if memory runs out, or if the difference would not
 * fit. A small sample rules out a chunk in which most elements changed. Neither input may change during the
 * call.
 */
size_t delta_encode(struct coder *coder, s3ckpt_dtype dtype, const void *base, const void *raw, size_t size,
                    void *to, uint32_t *raw_crc32c);

/*
 * Applies an untrusted difference to the base in `raw`, in place, and gives the result's checksum for the
 * caller to compare, unless `raw_crc32c` is NULL. It may return S3CKPT_DAMAGED or S3CKPT_NO_MEMORY, and `raw`
 * may then be partly changed. A wrong base shows either as damage or in the checksum.
 */
s3ckpt_status delta_apply(struct coder *coder, const void *stored, size_t stored_size, void *raw, size_t size,
                          uint32_t *raw_crc32c);

#endif
