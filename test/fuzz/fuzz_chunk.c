/* A codec's number, two bytes of raw size, and a stored chunk. The same bytes also make a round trip. */
#include "codec/coder.h"
#include "fuzz.h"

#define PREFIX 3

static const s3ckpt_dtype dtypes[] = {S3CKPT_U8, S3CKPT_F8_E4M3, S3CKPT_BF16, S3CKPT_F32, S3CKPT_F64};

/* One coder decodes by the portable path, and the other by the fastest. They must agree. */
static struct coder *coder_for(bool portable)
{
    static struct coder *coders[2];
    if (!coders[portable])
        REQUIRE(coders[portable] = coder_new());
    if (portable)
        coders[portable]->path = SHUFFLE_PORTABLE;
    return coders[portable];
}

static void seed_chunk(s3ckpt_dtype dtype, const uint8_t *raw, size_t size)
{
    const void *stored;
    size_t stored_size;
    struct buffer seed = {0};
    enum codec codec = codec_encode(coder_for(false), dtype, raw, size, &stored, &stored_size);
    buffer_append(&seed, (uint8_t[PREFIX]){(uint8_t)codec, (uint8_t)size, (uint8_t)(size >> 8)}, PREFIX);
    buffer_append(&seed, stored, stored_size);
    fuzz_seed(seed.data, seed.size);
    buffer_free(&seed);
}

void fuzz_seeds(void)
{
    /* Each byte of an element keeps these bits of noise, which brings out every mode of a plane. */
    static const uint8_t masks[][4] = {{0}, {0xff, 0x03, 0, 0x11}, {0xfe, 0, 0xff, 0x07}, {3, 3, 3, 3}};
    uint8_t raw[2056];
    uint64_t noise = 1;
    for (size_t m = 0; m < COUNT_OF(masks); m++) {
        for (size_t i = 0; i < sizeof raw; i++) {
            noise = noise * UINT64_C(6364136223846793005) + 1;
            raw[i] = (uint8_t)(noise >> 56) & masks[m][i % 4];
        }
        for (size_t d = 0; d < COUNT_OF(dtypes); d++)
            seed_chunk(dtypes[d], raw, sizeof raw);
    }
}

static void decode(enum codec codec, const char *stored, size_t stored_size, size_t size)
{
    char *fast = malloc(size), *plain = malloc(size);
    REQUIRE(fast && plain);
    /* A byte that either leaves unwritten then differs. */
    memset(fast, 1, size);
    memset(plain, 2, size);
    s3ckpt_status status = codec_decode(coder_for(false), codec, stored, stored_size, fast, size);
    REQUIRE(status == codec_decode(coder_for(true), codec, stored, stored_size, plain, size));
    REQUIRE(status == S3CKPT_DAMAGED || (status == S3CKPT_OK && !memcmp(fast, plain, size)));
    free(fast);
    free(plain);
}

static void round_trip(s3ckpt_dtype dtype, const char *raw, size_t size)
{
    const void *stored;
    size_t stored_size;
    char *back = malloc(size);
    enum codec codec = codec_encode(coder_for(false), dtype, raw, size, &stored, &stored_size);
    REQUIRE(back && (codec == CODEC_RAW ? stored_size == size : stored_size < size));
    REQUIRE(codec_decode(coder_for(true), codec, stored, stored_size, back, size) == S3CKPT_OK);
    REQUIRE(!memcmp(raw, back, size));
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
        round_trip(dtype, data + size - whole, whole);
}
