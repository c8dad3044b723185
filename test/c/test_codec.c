#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/size.h"
#include "codec/crc32c.h"
#include "codec/exponents_path.h"
#include "codec/planes.h"
#include "codec/sample.h"
#include "codec/shuffle.h"
#include "test/support/exponent_cases.h"
#include "test/support/testing.h"

#define ALL_CODECS (FAST_CODECS | SLOW_CODECS)

static struct coder *coder;
static unsigned codecs; /* Each test starts with all of them. */
static _Alignas(8) uint8_t chunk[CHUNK_MAX];

static const struct {
    s3ckpt_dtype dtype;
    size_t size;
} dtypes[] = {{S3CKPT_F8_E4M3, 1}, {S3CKPT_BF16, 2},  {S3CKPT_F16, 2}, {S3CKPT_F32, 4}, {S3CKPT_F64, 8},
              {S3CKPT_C64, 8},     {S3CKPT_C128, 16}, {S3CKPT_U8, 1},  {S3CKPT_I64, 8}};

/* Exactly `size` bytes at an odd address, so that ASan sees a step past the end. Free it at -1. */
static uint8_t *tight_copy(const void *data, size_t size)
{
    uint8_t *copy = malloc(size + 1);
    assert_non_null(copy);
    return memcpy(copy + 1, data, size);
}

static s3ckpt_status decode(enum codec codec, const void *stored, size_t stored_size, void *raw, size_t size)
{
    uint8_t *from = tight_copy(stored, stored_size), *to = tight_copy(chunk, size);
    memset(to, 0xa5, size);
    uint32_t crc;
    s3ckpt_status status = codec_decode(coder, codec, from, stored_size, to, size, size / 64 % 2, &crc);
    assert_true(status || crc == crc32c(0, to, size));
    memcpy(raw, to, size);
    free(from - 1);
    free(to - 1);
    return status;
}

struct outcome {
    enum codec codec;
    size_t size;
    const uint8_t *stored;
};

/* Encodes the chunk both to another place and in place, which must give the same. */
static struct outcome round_trip(s3ckpt_dtype dtype, size_t size)
{
    static uint8_t stored[CHUNK_MAX], back[CHUNK_MAX];
    uint8_t *raw = tight_copy(chunk, size), *to = tight_copy(back, size);
    struct encoded_chunk made = codec_encode(coder, codecs, dtype, raw, size, to);
    assert_true(made.codec == CODEC_RAW ? made.stored_size == size
                                        : made.stored_size < size && codecs & CODEC_BIT(made.codec));
    memcpy(stored, made.codec == CODEC_RAW ? raw : to, made.stored_size);
    assert_int_equal(made.raw_crc32c, crc32c(0, chunk, size));
    assert_int_equal(made.stored_crc32c, crc32c(0, stored, made.stored_size));
    assert_int_equal(decode(made.codec, stored, made.stored_size, back, size), S3CKPT_OK);
    assert_int_equal(memcmp(back, chunk, size), 0);

    struct encoded_chunk in_place = codec_encode(coder, codecs, dtype, raw, size, raw);
    assert_memory_equal(&in_place, &made, sizeof made);
    assert_int_equal(memcmp(raw, stored, made.stored_size), 0);
    free(raw - 1);
    free(to - 1);
    return (struct outcome){made.codec, made.stored_size, stored};
}

/* Thousandths of its size that a whole chunk takes. */
static size_t shrinks_to(s3ckpt_dtype dtype)
{
    return round_trip(dtype, CHUNK_MAX).size * 1000 / CHUNK_MAX;
}

/* Bell-shaped weights, or their squares, cut to the top `width` bytes of an fp32, or widened to fp64. */
static void fill_weights(size_t width, size_t size, bool squared)
{
    for (size_t i = 0; i < size / width; i++) {
        uint64_t bits = hash_mix(i + 1);
        double sum = (double)(bits >> 43) + (double)(bits >> 22 & 0x1fffff) + (double)(bits & 0x1fffff);
        double wide = (sum / 0x200000 - 1.5) * 0.0413;
        wide = squared ? wide * wide : wide;
        float narrow = (float)wide;
        memcpy(chunk + i * width, width == 8 ? (char *)&wide : (char *)&narrow + 4 - width, width);
    }
}

static void every_path_of_the_exponent_codec_agrees(void **state)
{
    (void)state;
    /* Each maker's way to prefetch has loops of its own, and any processor can run both. */
    for (uint64_t turn = 0; turn < (testing_in_full() ? 40000 : 1200); turn++) {
        prefetch_to_first_level = !prefetch_to_first_level;
        check_exponent_case(1 + turn / 2);
    }
}

static void planes_match_their_definition(void **state)
{
    (void)state;
    fill_noise(chunk, 4096, 1);
    for (size_t width = 2; width <= 8; width *= 2) {
        for (size_t count = 1; count <= 260; count++) {
            uint8_t *raw = tight_copy(chunk, width * count), *planes[PLANES_MAX];
            for (size_t p = 0; p < width; p++)
                planes[p] = tight_copy(chunk, count);
            shuffle_split(width, raw, count, planes);
            for (size_t i = 0; i < width * count; i++) {
                size_t p = i % width, below = p ? i - 1 : i + width - 1;
                assert_int_equal(planes[p][i / width], (uint8_t)(chunk[i] << 1 | chunk[below] >> 7));
            }
            memset(raw, 0, width * count);
            shuffle_join(width, (const uint8_t *const *)planes, count, raw);
            assert_memory_equal(raw, chunk, width * count);
            for (size_t p = 0; p < width; p++)
                free(planes[p] - 1);
            free(raw - 1);
        }
    }
}

static void weights_shrink_to_near_their_entropy(void **state)
{
    (void)state;
    fill_weights(2, CHUNK_MAX, false);
    assert_int_equal(round_trip(S3CKPT_BF16, CHUNK_MAX).codec, CODEC_EXPONENTS);
    assert_in_range(shrinks_to(S3CKPT_BF16), 640, 670);
    fill_weights(4, CHUNK_MAX, false);
    assert_int_equal(round_trip(S3CKPT_C64, CHUNK_MAX).codec, CODEC_EXPONENTS);
    assert_in_range(shrinks_to(S3CKPT_F32), 820, 835);

    codecs = SLOW_CODECS;
    fill_weights(2, CHUNK_MAX, false);
    assert_in_range(shrinks_to(S3CKPT_BF16), 640, 665);
    fill_weights(4, CHUNK_MAX, false);
    assert_in_range(shrinks_to(S3CKPT_F32), 820, 833);
    assert_in_range(shrinks_to(S3CKPT_C64), 820, 833);
    for (size_t i = 0; i < CHUNK_MAX; i += 4)
        chunk[i] = chunk[i + 1] = 0;
    codecs = ALL_CODECS;
    assert_in_range(shrinks_to(S3CKPT_F32), 320, 335); /* These are bf16 values held as fp32. */
    codecs = FAST_CODECS;
    assert_in_range(shrinks_to(S3CKPT_F32), 820, 835);
}

static void a_zstd_without_the_experimental_parameter_still_serves(void **state)
{
    (void)state;
    fill_weights(2, CHUNK_MAX, false);
    codecs = SLOW_CODECS;
    coder->no_symbols_mode = true;
    size_t thousandths = shrinks_to(S3CKPT_BF16);
    coder->no_symbols_mode = false;
    assert_in_range(thousandths, 640, 680);
}

static void an_idle_sign_bit_is_not_stored(void **state)
{
    (void)state;
    fill_weights(4, CHUNK_MAX, true);
    size_t without_sign = round_trip(S3CKPT_F32, CHUNK_MAX).size;
    assert_in_range(without_sign * 1000 / CHUNK_MAX, 820, 842);
    chunk[CHUNK_MAX - 1] |= 0x80; /* The sample misses one negative value, which then escapes. */
    assert_in_range(round_trip(S3CKPT_F32, CHUNK_MAX).size, without_sign + 1, without_sign + 80);

    codecs = SLOW_CODECS;
    fill_weights(4, CHUNK_MAX, true);
    struct outcome idle = round_trip(S3CKPT_F32, CHUNK_MAX);
    assert_int_equal(idle.stored[1], PLANE_SEVEN_BITS);
    chunk[CHUNK_MAX - 1] |= 0x80; /* one negative value, which the sample misses */
    struct outcome used = round_trip(S3CKPT_F32, CHUNK_MAX);
    assert_int_equal(used.stored[1], PLANE_RAW);
    assert_int_equal(used.size - idle.size, CHUNK_MAX / 32);
}

static void idle_rows_take_no_room(void **state)
{
    (void)state;
    fill_weights(4, CHUNK_MAX, false);
    for (size_t row = 0; row < CHUNK_MAX / 4096; row++)
        if (row % 10)
            memset(chunk + row * 4096, 0, 4096);
    assert_in_range(shrinks_to(S3CKPT_F32), 80, 95);
}

static void noise_is_raw_and_zeros_are_nothing(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        fill_noise(chunk, CHUNK_MAX, i);
        assert_int_equal(round_trip(dtypes[i].dtype, CHUNK_MAX).codec, CODEC_RAW);
        memset(chunk, 0, CHUNK_MAX);
        assert_int_equal(round_trip(dtypes[i].dtype, CHUNK_MAX).codec, CODEC_ZEROS);
        assert_int_equal(round_trip(dtypes[i].dtype, dtypes[i].size).codec, CODEC_ZEROS);
        chunk[CHUNK_MAX - 1] = 0x80; /* -0.0 */
        assert_in_range(round_trip(dtypes[i].dtype, CHUNK_MAX).size, 1, 1000);
    }
}

static void integers_take_plain_zstd(void **state)
{
    (void)state;
    for (uint64_t i = 0; i < CHUNK_MAX / 8; i++)
        memcpy(chunk + 8 * i, &i, 8);
    struct outcome outcome = round_trip(S3CKPT_I64, CHUNK_MAX);
    assert_int_equal(outcome.codec, CODEC_ZSTD);
    assert_in_range(outcome.size, 1, CHUNK_MAX / 4);
}

static void every_16_bit_pattern_survives(void **state)
{
    (void)state;
    for (size_t i = 0; i < 4; i++) {
        size_t width = dtypes[i + 1].size;
        fill_weights(width, CHUNK_MAX, false);
        for (uint32_t bits = 0; bits <= UINT16_MAX; bits++)
            memcpy(chunk + (bits + 1) * width - 2, &bits, 2);
        codecs = SLOW_CODECS;
        assert_int_equal(round_trip(dtypes[i + 1].dtype, CHUNK_MAX).codec, CODEC_PLANES);
        codecs = FAST_CODECS;
        assert_int_equal(round_trip(dtypes[i + 1].dtype, CHUNK_MAX).codec,
                         width < 8 ? CODEC_EXPONENTS : CODEC_RAW);
    }
}

/* Each byte of the element is noise under a mask of its own, so that the planes meet in every mix of modes.
 */
static size_t fill_mixture(uint64_t seed, size_t element_size, size_t most)
{
    static const uint8_t masks[] = {0xff, 0xff, 0x7f, 0x7f, 0xfe, 0x0f, 0x01, 0x00};
    size_t size = (1 + hash_mix(seed) % (most / element_size)) * element_size;
    uint64_t choices = hash_mix(~seed);
    fill_noise(chunk, size, seed);
    for (size_t i = 0; i < size; i++)
        chunk[i] &= masks[choices >> 3 * (i % element_size) & 7];
    if (seed % 3 == 0)
        chunk[choices % size] = 0xff;
    return size;
}

static void any_size_and_mixture_survives(void **state)
{
    (void)state;
    size_t used[CODEC_COUNT] = {0};
    for (uint64_t seed = 1; seed <= (testing_in_full() ? 40000 : 3000); seed++) {
        size_t which = seed % COUNT_OF(dtypes), most = seed % 200 ? (size_t)16 << seed % 11 : CHUNK_MAX;
        codecs = (unsigned[]){ALL_CODECS, FAST_CODECS, SLOW_CODECS, ALL_CODECS}[hash_mix(seed) >> 62];
        used[round_trip(dtypes[which].dtype, fill_mixture(seed, dtypes[which].size, most)).codec]++;
    }
    for (size_t codec = 0; codec < CODEC_COUNT; codec++)
        assert_true(used[codec] > 0);
}

static void the_layout_is_the_documented_one(void **state)
{
    (void)state;
    const uint8_t constant[] = {2, 1, 1, 0, 0, 1, 1, 0, 0, 0x01, 0x7f};
    for (size_t i = 0; i < 16; i++)
        memcpy(chunk + 2 * i, &(uint16_t){0xbf80}, 2);
    struct outcome outcome = round_trip(S3CKPT_BF16, 32);
    assert_int_equal(outcome.size, sizeof constant);
    assert_memory_equal(outcome.stored, constant, sizeof constant);

    const uint8_t seven[] = {1, 3, 8, 0, 0, 0x11, 0x20, 0x31, 0x40, 0x50, 0x60, 0x71, 0x80};
    uint8_t raw[9];
    assert_int_equal(decode(CODEC_PLANES, seven, sizeof seven, raw, sizeof raw), S3CKPT_OK);
    assert_memory_equal(raw, "\x10\x20\x30\x40\x50\x60\x70\x80\x8a", sizeof raw);
}

static void the_exponent_codec_reads_its_documented_example(void **state)
{
    (void)state;
    uint8_t stored[6 + 64 + 2 + 8 + 1 + 2] = {2, 7, 8, 1, 1, 0x7f}, raw[130];
    for (size_t i = 0; i < 64; i += 2)
        stored[6 + i + 1] = 0x01;
    memcpy(stored + 70, (uint8_t[]){1, 0, 0x04, 0, 0, 0, 0, 0, 0, 0, 0x80, 0x40, 0x40}, 13);
    assert_int_equal(decode(CODEC_EXPONENTS, stored, sizeof stored, raw, sizeof raw), S3CKPT_OK);
    for (size_t i = 0; i < 65; i++)
        assert_int_equal(raw[2 * i] | raw[2 * i + 1] << 8, i == 1   ? 0xc000
                                                           : i < 32 ? 0xbf80
                                                           : i < 64 ? 0x3f80
                                                                    : 0x4040);

    /* These are a width, rotation, symbol size, level count, code size and count of escapes that cannot be.
     */
    static const uint8_t edits[][2] = {{0, 0},  {0, 3},  {0, 8},     {1, 16},    {2, 0},
                                       {2, 9},  {3, 0},  {3, 5},     {4, 0},     {4, 4},
                                       {70, 0}, {70, 2}, {71, 0xff}, {72, 0x05}, {72, 0}};
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        uint8_t intact = stored[edits[i][0]];
        stored[edits[i][0]] = edits[i][1];
        assert_int_equal(decode(CODEC_EXPONENTS, stored, sizeof stored, raw, sizeof raw), S3CKPT_DAMAGED);
        stored[edits[i][0]] = intact;
    }
}

/* A sample can miss nearly all of a chunk. What is encoded in place must then still be whole. */
static void a_misleading_sample_costs_no_space(void **state)
{
    (void)state;
    static uint8_t noise[CHUNK_MAX];
    fill_noise(noise, sizeof noise, 3);
    fill_weights(2, CHUNK_MAX, false);
    /* The sample is a run of 32 elements in each of 32 shares, at the places that sample.c computes. */
    for (size_t share = CHUNK_MAX / 2 / 32, i = 0; i < 32; i++) {
        size_t at = 2 * (i * share + hash_mix(i + 1) % (share - 31));
        memcpy(noise + at, chunk + at, 64);
    }
    assert_true(sample_exponents((struct float_format){2, 8}, noise, CHUNK_MAX / 2).code_pays);
    memcpy(chunk, noise, CHUNK_MAX);
    codecs = FAST_CODECS;
    assert_int_equal(round_trip(S3CKPT_BF16, CHUNK_MAX).codec, CODEC_RAW);
}

static atomic_bool scribbling;

static void *scribble(void *unused)
{
    for (size_t at = 0; atomic_load(&scribbling); at = (at + 2) % 4096)
        ((volatile uint8_t *)chunk)[at]++;
    return unused;
}

/* A trainer must not change its state during a blocking save. If it does, the checkpoint should still open.
 */
static void floats_that_change_meanwhile_match_their_checksum(void **state)
{
    (void)state;
    static uint8_t stored[4096], back[4096];
    pthread_t thread;
    size_t wrong = 0;
    fill_weights(2, sizeof back, false);
    atomic_store(&scribbling, true);
    assert_int_equal(pthread_create(&thread, NULL, scribble, NULL), 0);
    for (size_t i = 0; i < 5000; i++) {
        uint32_t crc;
        struct encoded_chunk made =
            codec_encode(coder, FAST_CODECS, S3CKPT_BF16, chunk, sizeof back - 2, stored);
        wrong += codec_decode(coder, made.codec, stored, made.stored_size, back, sizeof back - 2,
                              KEEP_IN_CACHE, &crc) ||
                 crc != made.raw_crc32c;
    }
    atomic_store(&scribbling, false);
    pthread_join(thread, NULL);
    assert_int_equal(wrong, 0);
}

/* A flipped bit may decode to other bytes, which the chunk's checksum then refuses. A wrong size never does.
 */
static void damage_is_refused_within_bounds(void **state)
{
    (void)state;
    static uint8_t stored[8192], raw[8192];
    for (uint64_t seed = 1; seed <= (testing_in_full() ? 3000 : 200); seed++) {
        size_t which = seed % COUNT_OF(dtypes), size = fill_mixture(seed, dtypes[which].size, 4096);
        codecs = seed % 2 ? FAST_CODECS : SLOW_CODECS;
        struct outcome made = round_trip(dtypes[which].dtype, size);
        memcpy(stored, made.stored, made.size);
        assert_int_equal(decode(CODEC_COUNT, stored, made.size, raw, size), S3CKPT_DAMAGED);
        assert_int_equal(decode(made.codec, stored, made.size + 1, raw, size), S3CKPT_DAMAGED);
        assert_int_equal(decode(made.codec, stored, made.size, raw, 0), S3CKPT_DAMAGED);
        for (size_t cut = 0; cut < made.size; cut += 1 + cut / 8) {
            assert_int_equal(decode(made.codec, stored, cut, raw, size), S3CKPT_DAMAGED);
            uint8_t flip = (uint8_t)(1 << (seed + cut) % 8);
            stored[cut] ^= flip;
            s3ckpt_status status = decode(made.codec, stored, made.size, raw, size);
            assert_true(status == S3CKPT_OK || status == S3CKPT_DAMAGED);
            stored[cut] ^= flip;
        }
        if (made.codec == CODEC_ZSTD || made.codec == CODEC_RAW) {
            assert_int_equal(decode(made.codec, stored, made.size, raw, size + 1), S3CKPT_DAMAGED);
            assert_int_equal(decode(made.codec, stored, made.size, raw, size - 1), S3CKPT_DAMAGED);
        }
    }
}

static int allow_all_codecs(void **state)
{
    (void)state;
    codecs = ALL_CODECS;
    return 0;
}

#define codec_test(name) cmocka_unit_test_setup(name, allow_all_codecs)

int main(void)
{
    const struct CMUnitTest tests[] = {
        codec_test(every_path_of_the_exponent_codec_agrees),
        codec_test(the_exponent_codec_reads_its_documented_example),
        codec_test(a_misleading_sample_costs_no_space),
        codec_test(floats_that_change_meanwhile_match_their_checksum),
        codec_test(planes_match_their_definition),
        codec_test(weights_shrink_to_near_their_entropy),
        codec_test(a_zstd_without_the_experimental_parameter_still_serves),
        codec_test(an_idle_sign_bit_is_not_stored),
        codec_test(idle_rows_take_no_room),
        codec_test(noise_is_raw_and_zeros_are_nothing),
        codec_test(integers_take_plain_zstd),
        codec_test(every_16_bit_pattern_survives),
        codec_test(any_size_and_mixture_survives),
        codec_test(the_layout_is_the_documented_one),
        codec_test(damage_is_refused_within_bounds),
    };
    coder = coder_new();
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    coder_free(coder);
    return failures;
}
