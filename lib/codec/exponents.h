/*
 * CODEC_EXPONENTS gives the common exponents of floats short codes, and stores their other bits as they are.
 * docs/codecs.md specifies the layout, and defines the terms symbol, level, escape, plane, row, group and
 * block.
 */
#ifndef CODEC_EXPONENTS_H
#define CODEC_EXPONENTS_H

#include "s3ckpt.h"

/* The stored layout fixes these. */
enum { GROUP_ELEMENTS = 64, BLOCK_ELEMENTS = 8192, LEVELS_MAX = 4, CODE_BITS_MAX = 3 };

enum { TABLE_SIZE = 16, EXPONENTS_WORK_BYTES = 128 << 10 };

struct code_level {
    uint8_t bits;                /* The code with all its bits set is the escape. */
    uint8_t symbols[TABLE_SIZE]; /* The symbol of each other code. The remaining entries are 0. */
};

/* What a chunk's header says. */
struct exponent_code {
    uint8_t width, rotation, symbol_bits, level_count;
    struct code_level levels[LEVELS_MAX];
};

/*
 * One pass over a chunk, in either direction. Input and output may have any alignment, but must not overlap.
 */
struct exponent_pass {
    const uint8_t *from, *from_end;
    uint8_t *to, *to_end;
    bool bypass_cache; /* Set this unless the output will be read again at once. */
    void *work;        /* This must have EXPONENTS_WORK_BYTES, aligned to 64. */
    /* The pass computes these, and advances `from` and `to`. Only encoding computes the second. */
    uint32_t raw_crc32c, stored_crc32c;
};

/* The loops for one kind of processor. All paths write the same bytes, and refuse the same input. */
struct exponent_path {
    const char *name;
    bool (*is_supported)(void);
    bool (*encode_blocks)(const struct exponent_code *code, struct exponent_pass *pass);
    bool (*decode_blocks)(const struct exponent_code *code, struct exponent_pass *pass);
};

/* Lists the paths that this processor can run, fastest first. Returns NULL past the last. */
const struct exponent_path *exponent_path(size_t number);

/* Encodes all the input, which must be whole elements. Returns false if the output has too little room. */
bool exponents_encode(const struct exponent_path *path, const struct exponent_code *code,
                      struct exponent_pass *pass);
/* Returns false unless the untrusted input is exactly one chunk, which exactly fills the output. */
bool exponents_decode(const struct exponent_path *path, struct exponent_pass *pass);

#endif
