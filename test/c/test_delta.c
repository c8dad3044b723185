/* Differences: every path against a reader that was written from docs/codecs.md, a bit at a time. */
#include "base/random.h"
#include "base/size.h"
#include "codec/coder.h"
#include "codec/crc32c.h"
#include "codec/delta.h"
#include "codec/delta_path.h"
#include "test/support/testing.h"

static struct coder *coder;
static uint8_t base[CHUNK_MAX], raw[CHUNK_MAX], stored[CHUNK_MAX / 2];
static uint64_t dice;

static uint32_t roll(uint64_t sides)
{
    return (uint32_t)(hash_mix(++dice) % sides);
}

static void *copy_of(const void *data, size_t size)
{
    void *copy = malloc(size ? size : 1);
    assert_non_null(copy);
    return memcpy(copy, data, size);
}

static void add_to(uint8_t *elements, size_t i, size_t width, uint32_t step)
{
    uint32_t sum = element_at(elements, i, width) + step;
    memcpy(elements + i * width, &sum, width);
}

static size_t bit_position;

static uint32_t read_bits(size_t count)
{
    uint32_t value = 0;
    for (size_t i = 0; i < count; i++, bit_position++)
        value |= (uint32_t)(stored[bit_position / 8] >> bit_position % 8 & 1) << i;
    return value;
}

static void read_list(uint32_t *list, size_t count)
{
    uint32_t order = count ? read_bits(5) : 0;
    for (size_t i = 0; i < count; i++)
        for (list[i] = order; !read_bits(1);)
            list[i]++;
    for (size_t i = 0; i < count; i++)
        list[i] = (1U << list[i]) + read_bits(list[i]) - (1U << order);
}

static size_t read_set(uint32_t *set)
{
    size_t count = read_bits(19);
    read_list(set, count);
    for (size_t i = 1; i < count; i++)
        set[i] += set[i - 1] + 1;
    return count;
}

static void apply_as_documented(size_t stored_size, uint8_t *to, size_t size)
{
    static uint32_t ranks[1 << 18], steps[1 << 18], large[1 << 18], sizes[1 << 18];
    size_t width = stored[0];
    bit_position = 32;
    for (int c = 0; c < 4; c++) {
        size_t count = read_set(ranks), next = 0;
        for (size_t i = 0; i < count; i++)
            steps[i] = read_bits(1) ? -1U : 1;
        size_t large_count = read_set(large);
        read_list(sizes, large_count);
        for (size_t i = 0; i < large_count; i++)
            steps[large[i]] *= sizes[i] + 2;
        for (size_t i = 0, rank = 0; next < count; i++) {
            assert_true(i < size / width);
            uint32_t key = element_at(base, i, width) << (33 - 8 * width) >> 24;
            if ((key > stored[1]) + (key > stored[2]) + (key > stored[3]) == c && rank++ == ranks[next])
                add_to(to, i, width, steps[next++]);
        }
    }
    assert_int_equal((bit_position + 7) / 8, stored_size);
}

/* Returns the stored size. Copies of the exact size let ASan see any access beyond them. */
static size_t round_trip(s3ckpt_dtype dtype, size_t size)
{
    size_t stored_size = 0;
    for (size_t path = 0; (coder->delta_path = delta_path(path)); path++) {
        uint8_t *old = copy_of(base, size), *now = copy_of(raw, size);
        uint32_t crc = 0, applied_crc = 0;
        size_t written = delta_encode(coder, dtype, old, now, size, now, &crc);
        if (!path)
            memcpy(stored, now, stored_size = written);
        assert_int_equal(written, stored_size);
        assert_false(memcmp(now, written ? stored : raw, written ? written : size));
        if (written) {
            assert_int_equal(crc, crc32c(0, raw, size));
            assert_int_equal(delta_apply(coder, stored, written, old, size, &applied_crc), S3CKPT_OK);
            assert_false(memcmp(old, raw, size));
            assert_int_equal(applied_crc, crc);
            assert_int_equal(delta_apply(coder, stored, written, memcpy(old, base, size), size, NULL),
                             S3CKPT_OK);
            assert_false(memcmp(old, raw, size));
        }
        if (written && !path) {
            apply_as_documented(written, memcpy(old, base, size), size);
            assert_false(memcmp(old, raw, size));
        }
        free(old);
        free(now);
    }
    coder->delta_path = delta_path(0);
    return stored_size;
}

static void change_noise(size_t size, size_t width, uint32_t one_in, uint32_t step_bits)
{
    fill_noise(base, size, dice);
    memcpy(raw, base, size);
    for (size_t i = 0; i < size / width; i++)
        if (!roll(one_in))
            add_to(raw, i, width, roll(UINT64_C(2) << roll(step_bits)) * (roll(2) ? 1 : -1U));
}

/* Rounds weights to bf16 before and after each moves by up to `reach`. Returns the number of changes. */
static size_t train(float reach)
{
    size_t changes = 0;
    for (size_t i = 0; i < CHUNK_MAX / 2; i++) {
        float weight = ((float)(roll(1 << 22) + roll(1 << 22) + roll(1 << 22)) / (1 << 22) - 1.5F) / 4;
        float moved = weight + reach * ((float)roll(2001) / 1000 - 1);
        memcpy(base + 2 * i, (char *)&weight + 2, 2);
        memcpy(raw + 2 * i, (char *)&moved + 2, 2);
        changes += memcmp(base + 2 * i, raw + 2 * i, 2) != 0;
    }
    return changes;
}

static void any_size_width_and_step_survives(void **state)
{
    (void)state;
    static const s3ckpt_dtype dtypes[] = {S3CKPT_F8_E4M3, S3CKPT_BF16, S3CKPT_F16, S3CKPT_F32, S3CKPT_C64};
    size_t encoded = 0, cases = testing_in_full() ? 5000 : 300;
    for (size_t i = 0; i < cases; i++) {
        s3ckpt_dtype dtype = dtypes[i % COUNT_OF(dtypes)];
        size_t unit = s3ckpt_dtype_size(dtype);
        size_t size = i < 5 ? CHUNK_MAX : (1 + roll(UINT64_C(64) << roll(9))) * unit;
        change_noise(size, float_width(dtype), i < 5 ? 9 : 3U << roll(10), 1 + roll(32));
        encoded += round_trip(dtype, size) > 0;
    }
    assert_true(encoded > cases * 3 / 4);
}

static void the_extreme_places_and_steps_survive(void **state)
{
    (void)state;
    static const uint32_t steps[] = {1, -1U, 2, 0x7fffffff, 0x80000000, 0x80000001};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        size_t size = CHUNK_MAX - 4 * i;
        memcpy(raw, memset(base, i % 2 ? 0xff : 0, size), size);
        add_to(raw, 0, 4, steps[i]);
        add_to(raw, size / 4 - 1, 4, steps[i]);
        assert_in_range(round_trip(S3CKPT_F32, size), 1, 48);
    }
    memcpy(raw, base, CHUNK_MAX);
    assert_int_equal(round_trip(S3CKPT_BF16, CHUNK_MAX), 23);
}

/* The runs fill whole strips of one class, and end on either side of what the reader locates at a time. */
static void runs_of_changes_survive(void **state)
{
    (void)state;
    static const s3ckpt_dtype dtypes[] = {S3CKPT_F8_E4M3, S3CKPT_BF16, S3CKPT_F32};
    static const size_t lengths[] = {RANKS_AT_ONCE - 1, RANKS_AT_ONCE, RANKS_AT_ONCE + 1, 2 * STRIP_MAX + 1};
    for (size_t i = 0; i < COUNT_OF(dtypes) * COUNT_OF(lengths) * 2; i++) {
        size_t width = float_width(dtypes[i % 3]), size = (size_t)16 * STRIP_MAX * width;
        if (i < COUNT_OF(dtypes) * COUNT_OF(lengths))
            memset(base, 0x3c, size);
        else
            fill_noise(base, size, i);
        memcpy(raw, base, size);
        for (size_t at = 0; at < lengths[i % 4]; at++)
            add_to(raw, STRIP_MAX + at, width, 1);
        assert_true(round_trip(dtypes[i % 3], size) > 0);
    }
}

/* Without the classes, the places and signs of a 2% change would alone take 8.1 bits each. */
static void a_change_takes_few_bits(void **state)
{
    (void)state;
    size_t changes = train(5e-6F);
    assert_in_range(changes, CHUNK_MAX / 2 / 70, CHUNK_MAX / 2 / 40);
    assert_in_range(8 * round_trip(S3CKPT_BF16, CHUNK_MAX), changes, changes * 15 / 2);
    changes = train(1e-4F);
    assert_in_range(changes, CHUNK_MAX / 2 / 6, CHUNK_MAX / 2 / 4);
    assert_in_range(8 * round_trip(S3CKPT_BF16, CHUNK_MAX), changes, changes * 11 / 2);
}

static void what_does_not_suit_is_left_alone(void **state)
{
    (void)state;
    change_noise(CHUNK_MAX, 4, 1, 20);
    assert_int_equal(round_trip(S3CKPT_F32, CHUNK_MAX), 0);
    /* These are under half of the elements, but more than a difference may hold. */
    change_noise(CHUNK_MAX, 1, 3, 8);
    assert_int_equal(round_trip(S3CKPT_F8_E5M2, CHUNK_MAX), 0);
    memcpy(raw, base, 4096);
    assert_int_equal(round_trip(S3CKPT_I32, 4096), 0);
    assert_int_equal(round_trip(S3CKPT_F64, 4096), 0);
    assert_int_equal(round_trip(S3CKPT_F32, 4094), 0);
    assert_int_equal(round_trip(S3CKPT_F32, 44), 0);
    assert_true(delta_suits(S3CKPT_BF16) && !delta_suits(S3CKPT_F64) && !delta_suits(S3CKPT_U16));
}

static void the_documented_example_applies(void **state)
{
    (void)state;
    static const uint8_t example[] = {0x02, 0x7e, 0x7f, 0x7f, 0x00, 0x00, 0x00, 0x00, 0x80,
                                      0x00, 0x00, 0x40, 0x19, 0x00, 0x80, 0x30, 0x08, 0x00,
                                      0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00};
    uint16_t values[32], wanted[32];
    for (size_t i = 0; i < 32; i++)
        values[i] = wanted[i] = i % 2 ? 0x3f80 : 0x3f00;
    wanted[1] = 0x3f81;
    wanted[5] = 0x3f7e;
    uint32_t crc;
    assert_int_equal(delta_apply(coder, example, sizeof example, values, sizeof values, &crc), S3CKPT_OK);
    assert_memory_equal(values, wanted, sizeof values);
}

static bool goes_unnoticed(const uint8_t *difference, size_t stored_size, size_t size)
{
    bool unnoticed = false;
    for (size_t path = 0; (coder->delta_path = delta_path(path)); path++) {
        uint8_t *result = copy_of(base, size), *exact = copy_of(difference, stored_size);
        uint32_t crc = 0;
        s3ckpt_status status = delta_apply(coder, exact, stored_size, result, size, &crc);
        assert_true(status == S3CKPT_DAMAGED || (status == S3CKPT_OK && crc == crc32c(0, result, size)));
        unnoticed |= status == S3CKPT_OK && crc == crc32c(0, raw, size) && memcmp(result, raw, size) != 0;
        free(result);
        free(exact);
    }
    coder->delta_path = delta_path(0);
    return unnoticed;
}

static void damage_and_a_wrong_base_are_noticed(void **state)
{
    (void)state;
    enum { SIZE = 1002 };
    change_noise(SIZE, 2, 12, 10);
    size_t size = round_trip(S3CKPT_BF16, SIZE);
    assert_true(size > 50);
    for (size_t bit = 0; bit < 8 * size; bit++) {
        stored[bit / 8] ^= (uint8_t)(1 << bit % 8);
        assert_false(goes_unnoticed(stored, size, SIZE));
        stored[bit / 8] ^= (uint8_t)(1 << bit % 8);
    }
    for (size_t at = 0; at < SIZE; at++) {
        base[at] ^= 0x40;
        assert_false(goes_unnoticed(stored, size, SIZE));
        base[at] ^= 0x40;
    }
    uint32_t crc;
    stored[size] = 0;
    for (size_t cut = 0; cut <= size + 1; cut++)
        assert_int_equal(delta_apply(coder, stored, cut, memcpy(raw, base, SIZE), SIZE, &crc),
                         cut == size ? S3CKPT_OK : S3CKPT_DAMAGED);
    assert_int_equal(delta_apply(coder, stored, size, memcpy(raw, base, SIZE), SIZE - 200, &crc),
                     S3CKPT_DAMAGED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_size_width_and_step_survives),
        cmocka_unit_test(the_extreme_places_and_steps_survive),
        cmocka_unit_test(runs_of_changes_survive),
        cmocka_unit_test(a_change_takes_few_bits),
        cmocka_unit_test(what_does_not_suit_is_left_alone),
        cmocka_unit_test(the_documented_example_applies),
        cmocka_unit_test(damage_and_a_wrong_base_are_noticed),
    };
    coder = coder_new();
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    coder_free(coder);
    return failures;
}
