/*
 * Splits floats into byte planes and joins them again. Each element of 2, 4 or 8 bytes is rotated left by one
 * bit, which puts the exponent at the top and the sign at the bottom, and its byte p goes to plane p.
 * Nothing need be aligned, and nothing may overlap.
 */
#ifndef CODEC_SHUFFLE_H
#define CODEC_SHUFFLE_H

#include "s3ckpt.h"

#define PLANES_MAX 8

void shuffle_split(size_t width, const uint8_t *raw, size_t count, uint8_t *const planes[]);
void shuffle_join(size_t width, const uint8_t *const planes[], size_t count, uint8_t *raw);

#endif
