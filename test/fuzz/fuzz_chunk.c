/* A codec's number, two bytes of raw size, and a stored chunk. The same bytes also make a round trip. */
#include "codec/coder.h"
#include "codec/crc32c.h"
#include "fuzz.h"

#define PREFIX 3

static const s3ckpt_dtype dtypes[] = {S3CKPT_U8,  S3CKPT_F8_E4M3, S3CKPT_BF16,   S3CKPT_F32,
                                      S3CKPT_F64, S3CKPT_F16,     S3CKPT_F8_E5M2};
static const unsigned codec_sets[] = {FAST_CODECS, SLOW_CODECS, FAST_CODECS | SLOW_CODECS};

/* Returns NULL past the last path of this processor. The paths must agree on every input. */
static struct coder *coder_for(size_t path)
{
    static struct coder *coder;
    if (!coder)
        REQUIRE(coder = coder_new());
    return (coder->path = exponent_path(path)) ? coder : NULL;
}

static void seed_chunk(s3ckpt_dtype dtype, unsigned codecs, const uint8_t *raw, size_t size)
{
    static uint8_t stored[CHUNK_MAX];
    struct buffer seed = {0};
    struct encoded_chunk chunk = codec_encode(coder_for(0), codecs, dtype, raw, size, stored);
    buffer_append(&seed, (uint8_t[PREFIX]){(uint8_t)chunk.codec, (uint8_t)size, (uint8_t)(size >> 8)},
                  PREFIX);
    buffer_append(&seed, chunk.codec == CODEC_RAW ? raw : stored, chunk.stored_size);
    fuzz_seed(seed.data, seed.size);
    buffer_free(&seed);
}

void fuzz_seeds(void)
{
    /* Each byte of an element keeps these bits of noise, which brings out every mode of a plane. */
    static const uint8_t masks[][4] = {
        {0}, {0xff, 0x03, 0, 0x11}, {0xfe, 0, 0xff, 0x07}, {3, 3, 3, 3}, {0xff, 0x87, 0xff, 0x87}};
    uint8_t raw[2056];
    uint64_t noise = 1;
    for (size_t m = 0; m < COUNT_OF(masks); m++) {
        for (size_t i = 0; i < sizeof raw; i++) {
            noise = noise * UINT64_C(6364136223846793005) + 1;
            raw[i] = (uint8_t)(noise >> 56) & masks[m][i % 4];
        }
        for (size_t d = 0; d < COUNT_OF(dtypes); d++)
            for (size_t set = 0; set < 2; set++)
                seed_chunk(dtypes[d], codec_sets[set], raw, sizeof raw);
    }
}

static void decode(enum codec codec, const char *stored, size_t stored_size, size_t size)
{
    char *raw = malloc(size);
    REQUIRE(raw);
    uint32_t crc, first_crc = 0;
    s3ckpt_status first_status = S3CKPT_OK;
    for (size_t path = 0; coder_for(path); path++) {
        memset(raw, (int)path + 1, size); /* A byte that a path leaves unwritten then differs. */
        s3ckpt_status status =
            codec_decode(coder_for(path), codec, stored, stored_size, raw, size, stored_size % 2, &crc);
        REQUIRE(status == S3CKPT_DAMAGED || (status == S3CKPT_OK && crc == crc32c(0, raw, size)));
        REQUIRE(!path || (status == first_status && (status || crc == first_crc)));
        first_status = status;
        first_crc = status ? 0 : crc;
    }
    free(raw);
}

static void round_trip(s3ckpt_dtype dtype, unsigned codecs, const char *raw, size_t size)
{
    char *stored = malloc(size), *back = malloc(size);
    REQUIRE(stored && back);
    uint32_t crc, first_crc = 0;
    for (size_t path = 0; coder_for(path); path++) {
        struct encoded_chunk chunk = codec_encode(coder_for(path), codecs, dtype, raw, size, stored);
        const char *bytes = chunk.codec == CODEC_RAW ? raw : stored;
        REQUIRE(chunk.codec == CODEC_RAW ? chunk.stored_size == size : chunk.stored_size < size);
        REQUIRE(chunk.stored_crc32c == crc32c(0, bytes, chunk.stored_size));
        REQUIRE(!path || chunk.stored_crc32c == first_crc);
        first_crc = chunk.stored_crc32c;
        REQUIRE(!codec_decode(coder_for(path), chunk.codec, bytes, chunk.stored_size, back, size,
                              BYPASS_CACHE, &crc));
        REQUIRE(!memcmp(raw, back, size) && crc == chunk.raw_crc32c);
    }
    free(stored);
    free(back);
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    (void)text;
    if (size < PREFIX)
        return;
    const uint8_t *prefix = (const uint8_t *)data;
    size_t raw_size = prefix[1] | (size_t)prefix[2] << 8;
    decode((enum codec)(prefix[0] % (CODEC_COUNT + 1)), data + PREFIX, size - PREFIX,
           raw_size ? raw_size : CHUNK_MAX);
    s3ckpt_dtype dtype = dtypes[prefix[0] % COUNT_OF(dtypes)];
    size_t whole = MIN(size - PREFIX, CHUNK_MAX) / s3ckpt_dtype_size(dtype) * s3ckpt_dtype_size(dtype);
    if (whole)
        round_trip(dtype, codec_sets[prefix[1] % COUNT_OF(codec_sets)], data + size - whole, whole);
}
