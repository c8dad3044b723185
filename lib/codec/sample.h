/* Cheap guesses at what will pay. A wrong one costs time or space, never correctness. */
#ifndef CODEC_SAMPLE_H
#define CODEC_SAMPLE_H

#include "codec/coder.h"

enum plan { PLAN_KEEP, PLAN_DROP_LOW_BIT, PLAN_CODE_SYMBOLS, PLAN_CODE_REPEATS };

/* One plan for each plane of `count` floats. False if all are PLAN_KEEP. */
bool sample_planes(size_t width, const uint8_t *raw, size_t count, enum plan plans[]);
/* Whether zstd is worth running over all these bytes. It overwrites the coder's output and scratch. */
bool sample_bytes(struct coder *coder, const uint8_t *raw, size_t size);

#endif
