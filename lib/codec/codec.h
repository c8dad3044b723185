/* Lossless compression. Each chunk is encoded on its own; docs/codecs.md specifies the stored bytes. */
#ifndef CODEC_CODEC_H
#define CODEC_CODEC_H

#include "s3ckpt.h"

#define CHUNK_MAX ((size_t)1 << 20)

/* Indexes store these numbers, so they must never change. */
enum codec { CODEC_RAW, CODEC_ZEROS, CODEC_ZSTD, CODEC_PLANES, CODEC_COUNT };

/* A coder holds working memory, which it allocates at first use. One thread may use it at a time. */
struct coder;
struct coder *coder_new(void);
void coder_free(struct coder *coder);

/* True if every byte is zero. `size` must be at least 1. */
bool codec_is_zeros(const void *raw, size_t size);

/*
 * Encodes 1 to CHUNK_MAX bytes of whole elements, at any alignment. If they do not shrink, or memory runs
 * out, it returns CODEC_RAW and *stored is `raw`. Otherwise *stored belongs to the coder, and is valid until
 * the coder's next use.
 */
enum codec codec_encode(struct coder *coder, s3ckpt_dtype dtype, const void *raw, size_t size,
                        const void **stored, size_t *stored_size);

/* Decodes untrusted bytes to exactly `size` raw ones, or returns S3CKPT_DAMAGED or S3CKPT_NO_MEMORY. */
s3ckpt_status codec_decode(struct coder *coder, enum codec codec, const void *stored, size_t stored_size,
                           void *raw, size_t size);

#endif
