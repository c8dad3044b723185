/* The header and the tail of a chunk. exponents_loops.h has the blocks that lie between them. */
#include "codec/exponents.h"

#include <pthread.h>

#include "base/size.h"
#include "codec/exponents_path.h"

enum { FIXED_HEADER_BYTES = 4 };

uint64_t set_bit_positions[2][257];
bool prefetch_to_first_level;

static void prepare_paths(void)
{
#if defined __x86_64__
    prefetch_to_first_level = __builtin_cpu_is("amd");
#endif
    for (unsigned half = 0; half < 2; half++)
        for (unsigned mask = 0; mask < 256; mask++)
            for (unsigned bit = 8; bit--;)
                if (mask >> bit & 1)
                    set_bit_positions[half][mask] = set_bit_positions[half][mask] << 8 | (8 * half + bit);
}

const struct exponent_path *exponent_path(size_t number)
{
    static const struct exponent_path *const paths[] = {
#if defined __x86_64__
        &exponents_avx512,
        &exponents_avx2,
#elif defined __aarch64__
        &exponents_neon,
#endif
        &exponents_portable
    };
    static pthread_once_t prepared = PTHREAD_ONCE_INIT;
    pthread_once(&prepared, prepare_paths);
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (paths[i]->is_supported() && !number--)
            return paths[i];
    return NULL;
}

static size_t symbol_count(const struct code_level *level)
{
    return ((size_t)1 << level->bits) - 1;
}

void code_tables_fill(struct code_tables *tables, const struct code_level *level)
{
    memset(tables, 0xff, sizeof *tables);
    /* No symbol may match an unused entry, but 0xff would match the last. */
    tables->symbol_by_low_bits[TABLE_SIZE - 1] = 0;
    for (size_t code = 0; code < symbol_count(level); code++) {
        uint8_t symbol = level->symbols[code], low_bits = symbol % TABLE_SIZE;
        if (tables->code_by_low_bits[low_bits] == 0xff) {
            tables->code_by_low_bits[low_bits] = tables->code_by_symbol[symbol] = (uint8_t)code;
            tables->symbol_by_low_bits[low_bits] = symbol;
        }
    }
}

static bool put(struct exponent_pass *pass, const void *bytes, size_t size)
{
    if (size > (size_t)(pass->to_end - pass->to))
        return false;
    memcpy(pass->to, bytes, size);
    pass->stored_crc32c = crc32c(pass->stored_crc32c, pass->to, size);
    pass->to += size;
    return true;
}

static bool take(struct exponent_pass *pass, void *bytes, size_t size)
{
    if (size > (size_t)(pass->from_end - pass->from))
        return false;
    memcpy(bytes, pass->from, size);
    pass->from += size;
    return true;
}

bool exponents_encode(const struct exponent_path *path, const struct exponent_code *code,
                      struct exponent_pass *pass)
{
    uint8_t header[FIXED_HEADER_BYTES + LEVELS_MAX * TABLE_SIZE] = {code->width, code->rotation,
                                                                    code->symbol_bits, code->level_count};
    size_t size = FIXED_HEADER_BYTES;
    for (const struct code_level *level = code->levels; level < code->levels + code->level_count; level++) {
        header[size++] = level->bits;
        memcpy(header + size, level->symbols, symbol_count(level));
        size += symbol_count(level);
    }
    pass->raw_crc32c = pass->stored_crc32c = 0;
    if (!put(pass, header, size) || !path->encode_blocks(code, pass))
        return false;
    size_t tail_size = (size_t)(pass->from_end - pass->from);
    if (!put(pass, pass->from, tail_size))
        return false;
    pass->raw_crc32c = crc32c(pass->raw_crc32c, pass->to - tail_size, tail_size);
    return true;
}

static bool take_header(struct exponent_pass *pass, struct exponent_code *code)
{
    uint8_t header[FIXED_HEADER_BYTES];
    if (!take(pass, header, sizeof header))
        return false;
    *code = (struct exponent_code){
        .width = header[0], .rotation = header[1], .symbol_bits = header[2], .level_count = header[3]};
    if ((code->width != 1 && code->width != 2 && code->width != 4) || code->rotation >= 8 * code->width ||
        code->symbol_bits < 1 || code->symbol_bits > 8 || code->level_count < 1 ||
        code->level_count > LEVELS_MAX)
        return false;
    for (struct code_level *level = code->levels; level < code->levels + code->level_count; level++)
        if (!take(pass, &level->bits, 1) || level->bits < 1 || level->bits > CODE_BITS_MAX ||
            !take(pass, level->symbols, symbol_count(level)))
            return false;
    return true;
}

bool exponents_decode(const struct exponent_path *path, struct exponent_pass *pass)
{
    struct exponent_code code;
    pass->raw_crc32c = 0;
    if (!take_header(pass, &code) || (pass->to_end - pass->to) % code.width ||
        !path->decode_blocks(&code, pass))
        return false;
    size_t tail_size = (size_t)(pass->to_end - pass->to);
    if (!take(pass, pass->to, tail_size))
        return false;
    pass->raw_crc32c = crc32c(pass->raw_crc32c, pass->to, tail_size);
    return pass->from == pass->from_end;
}
