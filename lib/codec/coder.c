#include "codec/coder.h"

#include <stdlib.h>

#include "codec/delta_path.h"

/*
 * These are ZSTD_c_literalCompressionMode and ZSTD_ps_enable. Negative levels skip the search for repeats and
 * Huffman coding; the parameter turns the latter back on. It is experimental, so a later zstd may refuse it.
 */
#define LITERAL_COMPRESSION ((ZSTD_cParameter)1002)
#define LITERAL_COMPRESSION_ON 1
#define LONGEST_MIN_MATCH 7

struct coder *coder_new(void)
{
    struct coder *coder = malloc(sizeof *coder);
    if (coder)
        *coder = (struct coder){.path = exponent_path(0), .delta_path = delta_path(0)};
    return coder;
}

void coder_free(struct coder *coder)
{
    if (!coder)
        return;
    ZSTD_freeCCtx(coder->compressor);
    ZSTD_freeDCtx(coder->decompressor);
    free(coder->output);
    free(coder->scratch);
    free(coder->delta_work);
    free(coder);
}

uint8_t *coder_output(struct coder *coder)
{
    return coder->output ? coder->output : (coder->output = aligned_alloc(64, CODER_OUTPUT_BYTES));
}

uint8_t *coder_scratch(struct coder *coder)
{
    return coder->scratch ? coder->scratch : (coder->scratch = aligned_alloc(64, CHUNK_MAX));
}

static void configure(struct coder *coder, enum zstd_search how)
{
    ZSTD_CCtx *zstd = coder->compressor;
    ZSTD_CCtx_reset(zstd, ZSTD_reset_session_and_parameters);
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_compressionLevel, 1);
    if (how == SEARCH_REPEATS)
        return;
    if (!coder->no_symbols_mode)
        coder->no_symbols_mode =
            ZSTD_isError(ZSTD_CCtx_setParameter(zstd, LITERAL_COMPRESSION, LITERAL_COMPRESSION_ON));
    if (!coder->no_symbols_mode)
        ZSTD_CCtx_setParameter(zstd, ZSTD_c_compressionLevel, ZSTD_minCLevel());
    /* Short repeats among exponents occur by chance, and cost more than they save. */
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_minMatch, LONGEST_MIN_MATCH);
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_hashLog, 6);
}

size_t coder_compress(struct coder *coder, enum zstd_search how, const void *data, size_t size, uint8_t *to)
{
    if (!coder->compressor && !(coder->compressor = ZSTD_createCCtx()))
        return 0;
    configure(coder, how);
    size_t room = (size_t)(coder->output + CODER_OUTPUT_BYTES - to);
    size_t frame_size = ZSTD_compress2(coder->compressor, to, room, data, size);
    return ZSTD_isError(frame_size) || frame_size >= size ? 0 : frame_size;
}

s3ckpt_status coder_decompress(struct coder *coder, const void *frame, size_t frame_size, void *to,
                               size_t size)
{
    /* Checking the magic number rejects skippable frames, and the legacy formats that zstd may accept. */
    uint32_t magic = ZSTD_MAGICNUMBER;
    if (frame_size < sizeof magic || memcmp(frame, &magic, sizeof magic) ||
        ZSTD_findFrameCompressedSize(frame, frame_size) != frame_size)
        return S3CKPT_DAMAGED;
    if (!coder->decompressor && !(coder->decompressor = ZSTD_createDCtx()))
        return S3CKPT_NO_MEMORY;
    return ZSTD_decompressDCtx(coder->decompressor, to, size, frame, frame_size) == size ? S3CKPT_OK
                                                                                         : S3CKPT_DAMAGED;
}
