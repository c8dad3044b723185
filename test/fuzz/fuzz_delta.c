/* Two bytes of raw size, and a difference from noise. The same bytes are also spread over it as changes. */
#include "codec/coder.h"
#include "codec/crc32c.h"
#include "codec/delta.h"
#include "codec/delta_path.h"
#include "fuzz.h"
#include "test/support/testing.h"

#define PREFIX 2
/* These sizes span two strips of the reader. One rare prefix stands for the largest chunk, which is slow. */
#define SIZES 20000

static const s3ckpt_dtype dtypes[] = {S3CKPT_F8_E4M3, S3CKPT_BF16, S3CKPT_F32};
static uint8_t base[CHUNK_MAX], changed[CHUNK_MAX], stored[PREFIX + CHUNK_MAX / 2];

/* Returns NULL past the last path of this processor. The paths must agree on every input. */
static struct coder *coder_for(size_t path)
{
    static struct coder *coder;
    if (!coder) {
        REQUIRE(coder = coder_new());
        fill_noise(base, sizeof base, 1);
    }
    return (coder->delta_path = delta_path(path)) ? coder : NULL;
}

/* Each pair of bytes is a gap and a change. */
static size_t encode(size_t path, s3ckpt_dtype dtype, const uint8_t *pairs, size_t pairs_size, size_t size)
{
    struct coder *coder = coder_for(path);
    memcpy(changed, base, size);
    for (size_t i = 0, at = 0; i + 1 < pairs_size; i += 2)
        changed[(at += pairs[i]) % size] += pairs[i + 1];
    uint32_t crc;
    size_t stored_size = delta_encode(coder, dtype, base, changed, size, stored + PREFIX, &crc);
    REQUIRE(!stored_size || crc == crc32c(0, changed, size));
    return stored_size;
}

void fuzz_seeds(void)
{
    stored[0] = 0xff;
    stored[1] = 0x01;
    for (size_t d = 0; d < COUNT_OF(dtypes); d++)
        for (size_t changes = 0; changes < 30; changes = 4 * changes + 1)
            fuzz_seed(stored, PREFIX + encode(0, dtypes[d], base, 2 * changes, 0x200));
}

/* Returns the result's checksum, or a larger number if the difference is refused. */
static uint64_t apply(size_t path, const void *difference, size_t stored_size, size_t size)
{
    struct coder *coder = coder_for(path);
    uint8_t *raw = malloc(size);
    REQUIRE(raw);
    uint32_t crc;
    s3ckpt_status status = delta_apply(coder, difference, stored_size, memcpy(raw, base, size), size, &crc);
    REQUIRE(status == S3CKPT_DAMAGED || (status == S3CKPT_OK && crc == crc32c(0, raw, size)));
    REQUIRE(delta_apply(coder, difference, stored_size, memcpy(raw, base, size), size, NULL) == status);
    REQUIRE(status || crc == crc32c(0, raw, size));
    free(raw);
    return status ? UINT64_MAX : crc;
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    (void)text;
    if (size < PREFIX)
        return;
    const uint8_t *prefix = (const uint8_t *)data;
    size_t given = prefix[0] | (size_t)prefix[1] << 8,
           raw_size = given == 0xa5a5 ? CHUNK_MAX : 1 + given % SIZES;
    uint64_t first = apply(0, data + PREFIX, size - PREFIX, raw_size);
    for (size_t path = 1; coder_for(path); path++)
        REQUIRE(apply(path, data + PREFIX, size - PREFIX, raw_size) == first);
    for (size_t path = 0; coder_for(path); path++) {
        size_t stored_size = encode(path, dtypes[size % COUNT_OF(dtypes)], prefix, size, raw_size);
        REQUIRE(!stored_size ||
                apply(0, stored + PREFIX, stored_size, raw_size) == crc32c(0, changed, raw_size));
    }
}
