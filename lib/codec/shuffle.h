/*
 * Splits floats into byte planes and joins them again. Each element of 2, 4 or 8 bytes is rotated left by one
 * bit, which puts the exponent at the top and the sign at the bottom, and its byte p goes to plane p.
 * Nothing need be aligned, and nothing may overlap.
 */
#ifndef CODEC_SHUFFLE_H
#define CODEC_SHUFFLE_H

#include "s3ckpt.h"

#define PLANES_MAX 8

enum shuffle_path { SHUFFLE_PORTABLE, SHUFFLE_AVX2 };

/* Returns the fastest path that this processor can run. */
enum shuffle_path shuffle_best(void);
void shuffle_split(enum shuffle_path path, size_t width, const uint8_t *raw, size_t count,
                   uint8_t *const planes[]);
void shuffle_join(enum shuffle_path path, size_t width, const uint8_t *const planes[], size_t count,
                  uint8_t *raw);

#ifdef __x86_64__
/* These handle whole vectors only, and return the number of elements done. shuffle.c does the rest. */
size_t shuffle_split_avx2(size_t width, const uint8_t *raw, size_t count, uint8_t *const planes[]);
size_t shuffle_join_avx2(size_t width, const uint8_t *const planes[], size_t count, uint8_t *raw);
#endif

#endif
