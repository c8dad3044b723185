/* Lossless compression. Each chunk is encoded on its own; docs/codecs.md specifies the stored bytes. */
#ifndef CODEC_CODEC_H
#define CODEC_CODEC_H

#include "s3ckpt.h"

#define CHUNK_MAX ((size_t)1 << 20)

/* Indexes store these numbers, so they must never change. */
enum codec { CODEC_RAW, CODEC_ZEROS, CODEC_ZSTD, CODEC_PLANES, CODEC_EXPONENTS, CODEC_COUNT };

/*
 * A set of codecs is an unsigned of these bits. The fast ones keep pace with a copy, and the slow ones use
 * zstd.
 */
#define CODEC_BIT(codec) (1U << (codec))
#define FAST_CODECS (CODEC_BIT(CODEC_ZEROS) | CODEC_BIT(CODEC_EXPONENTS))
#define SLOW_CODECS (CODEC_BIT(CODEC_ZSTD) | CODEC_BIT(CODEC_PLANES))

/* A coder holds working memory, which it allocates at first use. One thread may use it at a time. */
struct coder;
struct coder *coder_new(void);
void coder_free(struct coder *coder);

struct encoded_chunk {
    enum codec codec;
    uint32_t stored_size, raw_crc32c, stored_crc32c;
};

/*
 * Encodes and checksums 1 to CHUNK_MAX bytes of whole elements, with the best of a set of codecs. `to` has
 * room for `size` bytes, and either equals `raw` or does not overlap it. If the bytes do not shrink, or
 * memory runs out, the codec is CODEC_RAW and the caller stores `raw`, which is unchanged. `coder` may be
 * NULL.
 */
struct encoded_chunk codec_encode(struct coder *coder, unsigned codecs, s3ckpt_dtype dtype, const void *raw,
                                  size_t size, void *to);

/* Output that nothing reads soon is faster to write past the processor's cache. */
enum cache_use { KEEP_IN_CACHE, BYPASS_CACHE };

/*
 * Decodes untrusted bytes to exactly `size` raw ones, and gives their checksum for the caller to compare. It
 * may return S3CKPT_DAMAGED or S3CKPT_NO_MEMORY.
 */
s3ckpt_status codec_decode(struct coder *coder, enum codec codec, const void *stored, size_t stored_size,
                           void *raw, size_t size, enum cache_use cache, uint32_t *raw_crc32c);

#endif
