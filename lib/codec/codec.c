#include "codec/codec.h"

#include "base/error.h"
#include "codec/crc32c.h"
#include "codec/planes.h"
#include "codec/sample.h"

_Static_assert(EXPONENTS_WORK_BYTES <= CHUNK_MAX, "the coder's scratch is the working memory of a pass");

/*
 * A complex number counts as two floats. The width is 0 for a dtype that is no float, and the exponent has 0
 * bits where CODEC_EXPONENTS does not apply.
 */
static struct float_format format_of(s3ckpt_dtype dtype)
{
    switch (dtype) {
    case S3CKPT_F8_E4M3:
    case S3CKPT_F8_E4M3_FNUZ:
        return (struct float_format){1, 4};
    case S3CKPT_F8_E5M2:
    case S3CKPT_F8_E5M2_FNUZ:
        return (struct float_format){1, 5};
    case S3CKPT_F8_E8M0:
    case S3CKPT_F4_E2M1_X2:
        return (struct float_format){1, 0};
    case S3CKPT_F16:
    case S3CKPT_C32:
        return (struct float_format){2, 5};
    case S3CKPT_BF16:
        return (struct float_format){2, 8};
    case S3CKPT_F32:
    case S3CKPT_C64:
        return (struct float_format){4, 8};
    case S3CKPT_F64:
    case S3CKPT_C128:
        return (struct float_format){8, 0};
    default:
        return (struct float_format){0, 0};
    }
}

size_t float_width(s3ckpt_dtype dtype)
{
    return format_of(dtype).width;
}

static bool encode_exponents(struct coder *coder, const struct exponent_code *code, const uint8_t *raw,
                             size_t size, uint8_t *to, struct encoded_chunk *chunk)
{
    /* The raw bytes must outlive a pass that fails, so encoding in place goes through the coder's output. */
    uint8_t *output = to == raw ? coder_output(coder) : to;
    if (!output || !coder_scratch(coder))
        return false;
    struct exponent_pass pass = {.from = raw,
                                 .from_end = raw + size,
                                 .to = output,
                                 .to_end = output + size - 1,
                                 .bypass_cache = output == to,
                                 .work = coder->scratch};
    if (!exponents_encode(coder->path, code, &pass))
        return false;
    *chunk = (struct encoded_chunk){CODEC_EXPONENTS, (uint32_t)(pass.to - output), pass.raw_crc32c,
                                    pass.stored_crc32c};
    if (output != to)
        memcpy(to, output, chunk->stored_size);
    return true;
}

/* Returns the size of *stored, or 0 if the chunk would not shrink. */
static size_t encode_zstd(struct coder *coder, const uint8_t *raw, size_t size, const void **stored)
{
    if (!(*stored = coder_output(coder)) || !sample_shrinks_with_zstd(coder, raw, size))
        return 0;
    return coder_compress(coder, SEARCH_REPEATS, raw, size, coder->output);
}

struct encoded_chunk codec_encode(struct coder *coder, unsigned codecs, s3ckpt_dtype dtype, const void *raw,
                                  size_t size, void *to)
{
    /* Zeros only move the checksum's first state on, so they need not be read twice. */
    if (codecs & CODEC_BIT(CODEC_ZEROS) && !*(const uint8_t *)raw && all_same(raw, size, 1))
        return (struct encoded_chunk){CODEC_ZEROS, 0, crc32c_join(UINT32_MAX, UINT32_MAX, size), 0};
    struct float_format format = format_of(dtype);
    bool is_float = format.width && size % format.width == 0;
    enum codec slow_codec = is_float ? CODEC_PLANES : CODEC_ZSTD;
    bool may_be_slow = coder && codecs & CODEC_BIT(slow_codec);

    if (coder && codecs & CODEC_BIT(CODEC_EXPONENTS) && is_float && format.exponent_bits &&
        size / format.width >= GROUP_ELEMENTS) {
        struct exponent_sample sample = sample_exponents(format, raw, size / format.width);
        struct encoded_chunk chunk;
        if (sample.code_pays && !(sample.mantissas_repeat && may_be_slow) &&
            encode_exponents(coder, &sample.code, raw, size, to, &chunk))
            return chunk;
    }

    uint32_t crc = crc32c_uncached(raw, size);
    const void *stored;
    size_t stored_size = !may_be_slow ? 0
                         : is_float   ? planes_encode(coder, format.width, raw, size, &stored)
                                      : encode_zstd(coder, raw, size, &stored);
    if (!stored_size)
        return (struct encoded_chunk){CODEC_RAW, (uint32_t)size, crc, crc};
    memcpy(to, stored, stored_size);
    return (struct encoded_chunk){slow_codec, (uint32_t)stored_size, crc, crc32c(0, stored, stored_size)};
}

static s3ckpt_status decode_exponents(struct coder *coder, struct exponent_pass pass, uint32_t *raw_crc32c)
{
    if (!(pass.work = coder_scratch(coder)))
        return S3CKPT_NO_MEMORY;
    bool whole = exponents_decode(coder->path, &pass);
    *raw_crc32c = pass.raw_crc32c;
    return whole ? S3CKPT_OK : S3CKPT_DAMAGED;
}

s3ckpt_status codec_decode(struct coder *coder, enum codec codec, const void *stored, size_t stored_size,
                           void *raw, size_t size, enum cache_use cache, uint32_t *raw_crc32c)
{
    if (!size || size > CHUNK_MAX)
        return S3CKPT_DAMAGED;
    if (codec == CODEC_EXPONENTS)
        return decode_exponents(coder,
                                (struct exponent_pass){.from = stored,
                                                       .from_end = (const uint8_t *)stored + stored_size,
                                                       .to = raw,
                                                       .to_end = (uint8_t *)raw + size,
                                                       .bypass_cache = cache == BYPASS_CACHE},
                                raw_crc32c);
    if (codec == CODEC_ZSTD)
        TRY(coder_decompress(coder, stored, stored_size, raw, size));
    else if (codec == CODEC_PLANES)
        TRY(planes_decode(coder, stored, stored_size, raw, size));
    else if (codec == CODEC_RAW && stored_size == size)
        memmove(raw, stored, size);
    else if (codec == CODEC_ZEROS && !stored_size)
        memset(raw, 0, size);
    else
        return S3CKPT_DAMAGED;
    *raw_crc32c = crc32c(0, raw, size);
    return S3CKPT_OK;
}
