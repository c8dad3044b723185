/* Guesses from a small sample how to encode a chunk. A wrong guess costs time or space, never data. */
#ifndef CODEC_SAMPLE_H
#define CODEC_SAMPLE_H

#include "codec/coder.h"

enum plane_plan { PLAN_KEEP, PLAN_DROP_LOW_BIT, PLAN_CODE_SYMBOLS, PLAN_CODE_REPEATS };

/* Where a float keeps its exponent. The sign is the top bit, and the mantissa lies below the exponent. */
struct float_format {
    uint8_t width, exponent_bits;
};

struct exponent_sample {
    struct exponent_code code;
    bool code_pays;
    /* Masks, many zeros, and values widened from a shorter dtype set this. CODEC_PLANES suits them better. */
    bool mantissas_repeat;
};

/* Designs a code for `count` floats. */
struct exponent_sample sample_exponents(struct float_format format, const uint8_t *raw, size_t count);
/* Chooses a plan for each plane of `count` floats. Returns false if no plane is worth compressing. */
bool sample_planes(size_t width, const uint8_t *raw, size_t count, enum plane_plan plans[]);
/* True if zstd is worth running over these bytes. It overwrites the coder's output and scratch. */
bool sample_shrinks_with_zstd(struct coder *coder, const uint8_t *raw, size_t size);

#endif
