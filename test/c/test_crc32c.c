#include <string.h>
#include <sys/mman.h>

#include "base/size.h"
#include "codec/crc32c.h"
#include "test/support/testing.h"

static uint8_t noise[70000];

static uint32_t bit_by_bit(const uint8_t *data, size_t size)
{
    uint32_t crc = ~0u;
    for (size_t bit = 0; bit < 8 * size; bit++)
        crc = crc >> 1 ^ ((crc ^ (uint32_t)data[bit / 8] >> bit % 8) & 1 ? 0x82f63b78 : 0);
    return ~crc;
}

/* The usual check value, and two from RFC 3720. */
static void published_values(void **state)
{
    (void)state;
    uint8_t block[32] = {0};
    assert_int_equal(crc32c(0, NULL, 0), 0);
    assert_int_equal(crc32c(0, "123456789", 9), 0xe3069283);
    assert_int_equal(crc32c(0, block, sizeof block), 0x8a9136aa);
    memset(block, 0xff, sizeof block);
    assert_int_equal(crc32c(0, block, sizeof block), 0x62a8ab43);
}

static void any_length_and_alignment_matches_the_definition(void **state)
{
    (void)state;
    for (size_t size = 0; size < sizeof noise - 64; size += 1 + size / 16)
        assert_int_equal(crc32c(0, noise + size % 61, size), bit_by_bit(noise + size % 61, size));
}

static void the_uncached_checksum_is_the_same(void **state)
{
    (void)state;
    static uint8_t more[MIB + 400];
    fill_noise(more, sizeof more, 2);
    const size_t starts[] = {0, 64 * KIB - 100, 333333, MIB};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        for (size_t size = starts[i]; size < starts[i] + 300; size++)
            assert_int_equal(crc32c_uncached(more + size % 61, size), crc32c(0, more + size % 61, size));
}

static void continuing_and_joining_equal_one_pass(void **state)
{
    (void)state;
    uint32_t whole = crc32c(0, noise, sizeof noise);
    for (size_t tail = 0; tail <= sizeof noise; tail += 1 + tail / 4) {
        size_t head = sizeof noise - tail;
        uint32_t first = crc32c(0, noise, head);
        assert_int_equal(crc32c(first, noise + head, tail), whole);
        assert_int_equal(crc32c_join(first, crc32c(0, noise + head, tail), tail), whole);
    }
}

static void sizes_past_32_bits(void **state)
{
    (void)state;
    size_t size = 4 * GIB + 5;
    void *zeros = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_ptr_not_equal(zeros, MAP_FAILED);
    madvise(zeros, size, MADV_HUGEPAGE);
    uint32_t start = crc32c(0, "start", 5), doubled = crc32c(0, zeros, 1);
    for (uint64_t done = 1; done < 4 * GIB; done *= 2)
        doubled = crc32c_join(doubled, doubled, done);
    assert_int_equal(crc32c(start, zeros, size), crc32c_join(start, crc32c(doubled, zeros, 5), size));
    munmap(zeros, size);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(published_values),
        cmocka_unit_test(any_length_and_alignment_matches_the_definition),
        cmocka_unit_test(the_uncached_checksum_is_the_same),
        cmocka_unit_test(continuing_and_joining_equal_one_pass),
        cmocka_unit_test(sizes_past_32_bits),
    };
    fill_noise(noise, sizeof noise, 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
