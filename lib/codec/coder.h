/* Inside the codecs: the coder's working memory, and its use of zstd. */
#ifndef CODEC_CODER_H
#define CODEC_CODER_H

#include <string.h>
#include <zstd.h>

#include "codec/codec.h"
#include "codec/shuffle.h"

/* zstd takes its fastest Huffman loop only with room for a whole block at its worst. */
#define CODER_OUTPUT_BYTES (CHUNK_MAX + CHUNK_MAX / 4)

/* What zstd is to look for. */
enum squeeze {
    SQUEEZE_SYMBOLS, /* common bytes alone, which is several times faster */
    SQUEEZE_REPEATS  /* repeated strings too */
};

struct coder {
    enum shuffle_path path;
    bool no_symbols_mode; /* this zstd refuses it, so a slower setting stands in */
    uint8_t *output;      /* CODER_OUTPUT_BYTES */
    uint8_t *scratch;     /* CHUNK_MAX */
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *decompressor;
};

/* Both allocate at first use, align to 64, and are NULL when memory runs out. */
uint8_t *coder_output(struct coder *coder);
uint8_t *coder_scratch(struct coder *coder);

/* Writes one zstd frame at `to`, in the coder's output. Returns its size, or 0 unless that is below `size`.
 */
size_t coder_squeeze(struct coder *coder, enum squeeze how, const void *data, size_t size, uint8_t *to);
/* From exactly one untrusted frame to exactly `size` bytes. */
s3ckpt_status coder_expand(struct coder *coder, const void *frame, size_t frame_size, void *to, size_t size);

static inline bool all_same(const uint8_t *bytes, size_t size, size_t period)
{
    return size <= period || !memcmp(bytes, bytes + period, size - period);
}

#endif
