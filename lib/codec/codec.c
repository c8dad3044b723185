#include "codec/codec.h"

#include "codec/planes.h"
#include "codec/sample.h"

/* Returns the size of one float, or 0 for other dtypes. A complex number counts as two floats. */
static size_t float_width(s3ckpt_dtype dtype)
{
    switch (dtype) {
    case S3CKPT_F8_E4M3:
    case S3CKPT_F8_E4M3_FNUZ:
    case S3CKPT_F8_E5M2:
    case S3CKPT_F8_E5M2_FNUZ:
    case S3CKPT_F8_E8M0:
    case S3CKPT_F4_E2M1_X2:
        return 1;
    case S3CKPT_F16:
    case S3CKPT_BF16:
    case S3CKPT_C32:
        return 2;
    case S3CKPT_F32:
    case S3CKPT_C64:
        return 4;
    case S3CKPT_F64:
    case S3CKPT_C128:
        return 8;
    default:
        return 0;
    }
}

bool codec_is_zeros(const void *raw, size_t size)
{
    return !*(const uint8_t *)raw && all_same(raw, size, 1);
}

enum codec codec_encode(struct coder *coder, s3ckpt_dtype dtype, const void *raw, size_t size,
                        const void **stored, size_t *stored_size)
{
    const uint8_t *bytes = raw;
    size_t width = float_width(dtype);
    *stored = raw;
    *stored_size = 0;
    if (codec_is_zeros(raw, size))
        return CODEC_ZEROS;
    if (width && size % width == 0) {
        if ((*stored_size = planes_encode(coder, width, bytes, size, stored)))
            return CODEC_PLANES;
    } else if (coder_output(coder) && sample_shrinks_with_zstd(coder, bytes, size)) {
        *stored = coder->output;
        if ((*stored_size = coder_compress(coder, SEARCH_REPEATS, raw, size, coder->output)))
            return CODEC_ZSTD;
    }
    *stored = raw;
    *stored_size = size;
    return CODEC_RAW;
}

s3ckpt_status codec_decode(struct coder *coder, enum codec codec, const void *stored, size_t stored_size,
                           void *raw, size_t size)
{
    if (!size || size > CHUNK_MAX)
        return S3CKPT_DAMAGED;
    if (codec == CODEC_ZSTD)
        return coder_decompress(coder, stored, stored_size, raw, size);
    if (codec == CODEC_PLANES)
        return planes_decode(coder, stored, stored_size, raw, size);
    if (codec == CODEC_RAW && stored_size == size)
        memmove(raw, stored, size);
    else if (codec == CODEC_ZEROS && !stored_size)
        memset(raw, 0, size);
    else
        return S3CKPT_DAMAGED;
    return S3CKPT_OK;
}
