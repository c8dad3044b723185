/* Private to lib/codec: the coder's working memory, and its calls to zstd. */
#ifndef CODEC_CODER_H
#define CODEC_CODER_H

#include <string.h>
#include <zstd.h>

#include "codec/codec.h"
#include "codec/exponents.h"

/* zstd uses its fastest Huffman loop only if the output has room for a block that does not shrink. */
#define CODER_OUTPUT_BYTES (CHUNK_MAX + CHUNK_MAX / 4)

/* The kinds of redundancy that zstd is asked to look for. */
enum zstd_search {
    SEARCH_SYMBOLS, /* It only gives common bytes short codes, which is several times faster. */
    SEARCH_REPEATS  /* It also searches for repeated strings. */
};

struct coder {
    const struct exponent_path *path;
    bool no_symbols_mode; /* This zstd refused the parameter that SEARCH_SYMBOLS needs. */
    uint8_t *output;      /* CODER_OUTPUT_BYTES */
    uint8_t *scratch;     /* CHUNK_MAX */
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *decompressor;
    const struct delta_path *delta_path;
    struct delta_work *delta_work;
};

/* Returns the bytes of one float of this dtype, or 0. A complex number counts as two floats. */
size_t float_width(s3ckpt_dtype dtype);

/* These return a buffer aligned to 64 bytes, allocating it at first use, or NULL if memory runs out. */
uint8_t *coder_output(struct coder *coder);
uint8_t *coder_scratch(struct coder *coder);

/* Writes a zstd frame at `to`, in the coder's output. Returns its size, or 0 if it fails or is no smaller. */
size_t coder_compress(struct coder *coder, enum zstd_search how, const void *data, size_t size, uint8_t *to);
/* Fails unless the untrusted input is exactly one zstd frame that yields exactly `size` bytes. */
s3ckpt_status coder_decompress(struct coder *coder, const void *frame, size_t frame_size, void *to,
                               size_t size);

/* True if the bytes consist of their first `period` bytes, repeated. */
static inline bool all_same(const uint8_t *bytes, size_t size, size_t period)
{
    return size <= period || !memcmp(bytes, bytes + period, size - period);
}

#endif
