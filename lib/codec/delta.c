/* The header of a difference, and the sample that decides it. delta_loops.h has the rest. */
#include "codec/delta.h"

#include "base/size.h"
#include "codec/coder.h"
#include "codec/delta_path.h"

enum { SAMPLE_GROUPS = 256, SAMPLE_GROUPS_MIN = 16, SAMPLE_CHANGES = 128 };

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

/* Multiples of the golden ratio cover a chunk evenly wherever they stop, and keep in step with no row. */
static size_t sampled_group(uint32_t turn, size_t groups)
{
    return (size_t)((uint64_t)(turn * 0x9e3779b9U) * groups >> 32);
}

/* Sets the limits so that the classes have equal shares of the changes. It is false if most elements changed.
 */
static inline __attribute__((always_inline)) bool sample(struct delta_header *header, const uint8_t *base,
                                                         const uint8_t *raw, size_t count, size_t width)
{
    uint32_t by_key[256] = {0};
    size_t groups = (count + GROUP_ELEMENTS - 1) / GROUP_ELEMENTS, seen = 0, changes = 0;
    for (uint32_t turn = 0; turn < MIN(groups, SAMPLE_GROUPS); turn++) {
        if (turn >= SAMPLE_GROUPS_MIN && changes >= SAMPLE_CHANGES)
            break;
        size_t ahead = sampled_group(turn + 8, groups) * GROUP_ELEMENTS * width;
        for (size_t line = ahead; line < MIN(ahead + width * LINE, count * width); line += LINE) {
            __builtin_prefetch(base + line);
            __builtin_prefetch(raw + line);
        }
        size_t first = sampled_group(turn, groups) * GROUP_ELEMENTS, end = MIN(first + GROUP_ELEMENTS, count);
        seen += end - first;
        if (!memcmp(base + first * width, raw + first * width, (end - first) * width))
            continue;
        for (size_t i = first; i < end; i++) {
            uint32_t old = element_at(base, i, width);
            if (old != element_at(raw, i, width)) {
                by_key[key_of(old, width)]++;
                changes++;
            }
        }
    }
    size_t key = 0, below = 0;
    for (size_t c = 1; c < CLASSES; c++) {
        while (key < 255 && (2 * below + by_key[key]) * CLASSES < 2 * c * changes)
            below += by_key[key++];
        header->limits[c - 1] = (uint8_t)(key ? key - 1 : 0);
    }
    return 2 * changes <= seen;
}

size_t delta_encode(struct coder *coder, s3ckpt_dtype dtype, const void *base, const void *raw, size_t size,
                    void *to, uint32_t *raw_crc32c)
{
    size_t width = float_width(dtype);
    if (!is_width(width) || !size || size > CHUNK_MAX || size % width)
        return 0;
    struct delta_pass pass = {.header.width = (uint8_t)width, .size = size};
    bool sparse = width == 2   ? sample(&pass.header, base, raw, size / 2, 2)
                  : width == 4 ? sample(&pass.header, base, raw, size / 4, 4)
                               : sample(&pass.header, base, raw, size, 1);
    if (!sparse || !(pass.work = work_of(coder)) || !coder->delta_path->encode(&pass, base, raw) ||
        sizeof pass.header + pass.stored_size > size / 2)
        return 0;
    memcpy(mempcpy(to, &pass.header, sizeof pass.header), pass.work->stored, pass.stored_size);
    *raw_crc32c = pass.raw_crc32c;
    return sizeof pass.header + pass.stored_size;
}

s3ckpt_status delta_apply(struct coder *coder, const void *stored, size_t stored_size, void *raw, size_t size,
                          uint32_t *raw_crc32c)
{
    struct delta_pass pass = {.size = size};
    if (size > CHUNK_MAX || stored_size < sizeof pass.header || stored_size > size / 2)
        return S3CKPT_DAMAGED;
    memcpy(&pass.header, stored, sizeof pass.header);
    const uint8_t *limits = pass.header.limits;
    if (!is_width(pass.header.width) || size % pass.header.width || limits[0] > limits[1] ||
        limits[1] > limits[2])
        return S3CKPT_DAMAGED;
    if (!(pass.work = work_of(coder)))
        return S3CKPT_NO_MEMORY;
    /* In this copy the reader may load whole words past the end. */
    pass.stored_size = stored_size - sizeof pass.header;
    memset(mempcpy(pass.work->stored, (const uint8_t *)stored + sizeof pass.header, pass.stored_size), 0, 16);
    if (!coder->delta_path->apply(&pass, raw))
        return S3CKPT_DAMAGED;
    *raw_crc32c = pass.raw_crc32c;
    return S3CKPT_OK;
}
