/* Lossless compression of one chunk, which decodes on its own. */
#ifndef CODEC_CODEC_H
#define CODEC_CODEC_H

#include "s3ckpt.h"

#define CHUNK_MAX ((size_t)1 << 20)

/* The numbers are stored. */
enum codec { CODEC_RAW, CODEC_ZEROS, CODEC_ZSTD, CODEC_PLANES, CODEC_COUNT };

/* Working memory for one thread at a time, allocated as it is first needed. */
struct coder;
struct coder *coder_new(void);
void coder_free(struct coder *coder);

/* For 1 byte or more. It stops at the first that is not. */
bool codec_is_zeros(const void *raw, size_t size);

/*
 * Encodes 1 to CHUNK_MAX bytes of whole elements, at any alignment. For CODEC_RAW, which is also the answer
 * when memory runs out, *stored is `raw`. Otherwise it lies in the coder until its next use, and is shorter
 * than `size`; CODEC_ZEROS has no bytes at all.
 */
enum codec codec_encode(struct coder *coder, s3ckpt_dtype dtype, const void *raw, size_t size,
                        const void **stored, size_t *stored_size);

/* Fills exactly `size` bytes from untrusted ones, or returns S3CKPT_DAMAGED or S3CKPT_NO_MEMORY. */
s3ckpt_status codec_decode(struct coder *coder, enum codec codec, const void *stored, size_t stored_size,
                           void *raw, size_t size);

#endif
