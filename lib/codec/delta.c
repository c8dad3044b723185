/* The header of a difference. delta_loops.h has the rest. */
#include "codec/delta.h"

#include "base/size.h"
#include "codec/coder.h"
#include "codec/delta_path.h"

const struct delta_path *delta_path(size_t number)
{
    static const struct delta_path *const paths[] = {
#ifdef __x86_64__
        &delta_avx512, &delta_avx2,
#endif
        &delta_portable};
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (paths[i]->is_supported() && !number--)
            return paths[i];
    return NULL;
}

static bool is_width(size_t width)
{
    return width == 1 || width == 2 || width == 4;
}

bool delta_suits(s3ckpt_dtype dtype)
{
    return is_width(float_width(dtype));
}

static struct delta_work *work_of(struct coder *coder)
{
    if (!coder->delta_work)
        coder->delta_work = aligned_alloc(LINE, sizeof *coder->delta_work);
    return coder->delta_work;
}

size_t delta_encode(struct coder *coder, s3ckpt_dtype dtype, const void *base, const void *raw, size_t size,
                    void *to, uint32_t *raw_crc32c)
{
    size_t width = float_width(dtype);
    if (!is_width(width) || !size || size > CHUNK_MAX || size % width)
        return 0;
    struct delta_pass pass = {.header.width = (uint8_t)width, .size = size};
    if (!(pass.work = work_of(coder)) || !coder->delta_path->encode(&pass, base, raw) ||
        sizeof pass.header + pass.stored_size > size / 2)
        return 0;
    memcpy(mempcpy(to, &pass.header, sizeof pass.header), pass.work->stored, pass.stored_size);
    *raw_crc32c = pass.raw_crc32c;
    return sizeof pass.header + pass.stored_size;
}

s3ckpt_status delta_apply(struct coder *coder, const void *stored, size_t stored_size, void *raw, size_t size,
                          uint32_t *raw_crc32c)
{
    struct delta_pass pass = {.size = size, .wants_crc32c = raw_crc32c != NULL};
    if (size > CHUNK_MAX || stored_size < sizeof pass.header || stored_size > size / 2)
        return S3CKPT_DAMAGED;
    memcpy(&pass.header, stored, sizeof pass.header);
    const uint8_t *limits = pass.header.limits;
    if (!is_width(pass.header.width) || size % pass.header.width || limits[0] > limits[1] ||
        limits[1] > limits[2])
        return S3CKPT_DAMAGED;
    if (!(pass.work = work_of(coder)))
        return S3CKPT_NO_MEMORY;
    /* In this copy the reader may load whole vectors past the end. */
    pass.stored_size = stored_size - sizeof pass.header;
    memset(mempcpy(pass.work->stored, (const uint8_t *)stored + sizeof pass.header, pass.stored_size), 0,
           (size_t)2 * LINE);
    if (!coder->delta_path->apply(&pass, raw))
        return S3CKPT_DAMAGED;
    if (raw_crc32c)
        *raw_crc32c = pass.raw_crc32c;
    return S3CKPT_OK;
}
