#include "test/support/exponent_cases.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "codec/crc32c.h"
#include "codec/exponents.h"

#define CHECK(condition) check(condition, #condition)

static uint64_t case_seed, draws;
static const struct exponent_path *path;
static _Alignas(64) uint8_t work[EXPONENTS_WORK_BYTES];

static void check(bool holds, const char *condition)
{
    if (holds)
        return;
    fprintf(stderr, "seed %llu, %s: %s is false\n", (unsigned long long)case_seed, path->name, condition);
    abort();
}

static size_t below(size_t limit)
{
    return hash_mix(case_seed << 32 | ++draws) % limit;
}

/* The bytes have a random alignment, and end where their allocation does, so that ASan sees a step past them.
 */
struct bytes {
    uint8_t *allocation, *start, *end;
};

static struct bytes bytes_new(const uint8_t *content, size_t size)
{
    size_t offset = 1 + hash_mix(case_seed + size) % 64;
    uint8_t *allocation = malloc(offset + size);
    CHECK(allocation);
    memset(allocation, (int)(uintptr_t)path, offset + size);
    if (content)
        memcpy(allocation + offset, content, size);
    return (struct bytes){allocation, allocation + offset, allocation + offset + size};
}

/* Symbols may repeat, and may agree in their low bits. */
static struct exponent_code draw_code(void)
{
    struct exponent_code code = {.width = (uint8_t)(1 << below(3))};
    code.rotation = (uint8_t)below(8UL * code.width);
    code.symbol_bits = (uint8_t)(below(2) ? 8 : 1 + below(8));
    code.level_count = (uint8_t)(1 + below(LEVELS_MAX));
    for (struct code_level *level = code.levels; level < code.levels + code.level_count; level++) {
        level->bits = (uint8_t)(1 + below(CODE_BITS_MAX));
        for (size_t i = 1; i < 1U << level->bits; i++)
            level->symbols[i - 1] = (uint8_t)below(1U << code.symbol_bits);
    }
    return code;
}

/* The share of symbols that are noise runs from none to all. */
static void draw_elements(const struct exponent_code *code, uint8_t *raw, size_t count)
{
    size_t noisy_quarters = below(5), bits = 8UL * code->width;
    for (size_t i = 0; i < count; i++) {
        uint64_t element = below(UINT64_C(1) << bits);
        const struct code_level *level = &code->levels[below(code->level_count)];
        if (below(4) >= noisy_quarters)
            element = element >> code->symbol_bits << code->symbol_bits |
                      level->symbols[below((1U << level->bits) - 1)];
        element = element << code->rotation | element >> (bits - code->rotation);
        memcpy(raw + i * code->width, &element, code->width);
    }
}

static struct exponent_pass pass_between(struct bytes from, struct bytes to)
{
    return (struct exponent_pass){from.start, from.end, to.start, to.end, case_seed % 2, work, 1, 1};
}

/* Returns the checksum of the output, with a bit above it set, or 0 if the input is refused. */
static uint64_t decode(const uint8_t *stored, size_t stored_size, size_t size, const uint8_t *expected)
{
    struct bytes from = bytes_new(stored, stored_size), to = bytes_new(NULL, size);
    struct exponent_pass pass = pass_between(from, to);
    bool whole = exponents_decode(path, &pass);
    CHECK(!whole || pass.raw_crc32c == crc32c(0, to.start, size));
    CHECK(!expected || (whole && memcmp(to.start, expected, size) == 0));
    free(from.allocation);
    free(to.allocation);
    return whole ? UINT64_C(1) << 32 | pass.raw_crc32c : 0;
}

/* Returns the size of the output, which it copies to `stored`, or 0 if `room` is too little. */
static size_t encode(const struct exponent_code *code, struct bytes raw, size_t room, uint8_t *stored)
{
    struct bytes to = bytes_new(NULL, room);
    struct exponent_pass pass = pass_between(raw, to);
    size_t size = exponents_encode(path, code, &pass) ? (size_t)(pass.to - to.start) : 0;
    CHECK(!size || pass.raw_crc32c == crc32c(0, raw.start, (size_t)(raw.end - raw.start)));
    CHECK(!size || pass.stored_crc32c == crc32c(0, to.start, size));
    memcpy(stored, to.start, size);
    free(to.allocation);
    return size;
}

static void check_damage(uint8_t *stored, size_t stored_size, size_t size)
{
    enum { FLIPS = 6 };
    for (size_t flip = 0; flip < FLIPS; flip++) {
        /* The header is at the front, and the codes of the last block are at the back. */
        size_t distance = below(1 + below(stored_size) / (1 + 8 * (flip / 2)));
        uint8_t *byte = flip % 2 ? stored + distance : stored + stored_size - 1 - distance, intact = *byte;
        *byte ^= (uint8_t)(1 << below(8));
        path = exponent_path(0);
        uint64_t outcome = decode(stored, stored_size, size, NULL);
        for (size_t i = 1; (path = exponent_path(i)); i++)
            CHECK(decode(stored, stored_size, size, NULL) == outcome);
        *byte = intact;
    }
}

uint32_t check_exponent_case(uint64_t seed)
{
    enum { MOST_ELEMENTS = 3 * BLOCK_ELEMENTS, MOST_STORED = 8 * MOST_ELEMENTS };
    static uint8_t first[MOST_STORED], stored[MOST_STORED];
    case_seed = seed;
    draws = 0;
    path = exponent_path(0);
    struct exponent_code code = draw_code();
    size_t count = seed % 16 ? 1 + below(seed % 4 ? 700 : MOST_ELEMENTS) : BLOCK_ELEMENTS * (1 + below(3));
    size_t size = count * code.width;
    struct bytes raw = bytes_new(NULL, size);
    draw_elements(&code, raw.start, count);

    size_t stored_size = encode(&code, raw, MOST_STORED, first);
    CHECK(stored_size);
    size_t shorter = below(stored_size);
    for (size_t i = 0; (path = exponent_path(i)); i++) {
        CHECK(encode(&code, raw, stored_size, stored) == stored_size &&
              memcmp(stored, first, stored_size) == 0);
        CHECK(!encode(&code, raw, stored_size - 1, stored) && !encode(&code, raw, shorter, stored));
        CHECK(decode(first, stored_size, size, raw.start));
        CHECK(!decode(first, stored_size + 1, size, NULL) && !decode(first, stored_size - 1, size, NULL));
        CHECK(!decode(first, shorter, size, NULL));
    }
    check_damage(first, stored_size, size);
    free(raw.allocation);
    return crc32c(0, first, stored_size);
}
