/* Guesses from a small sample how to encode a chunk. A wrong guess costs time or space, never data. */
#ifndef CODEC_SAMPLE_H
#define CODEC_SAMPLE_H

#include "codec/coder.h"

enum plane_plan { PLAN_KEEP, PLAN_DROP_LOW_BIT, PLAN_CODE_SYMBOLS, PLAN_CODE_REPEATS };

/* Chooses a plan for each plane of `count` floats. Returns false if no plane is worth compressing. */
bool sample_planes(size_t width, const uint8_t *raw, size_t count, enum plane_plan plans[]);
/* True if zstd is worth running over these bytes. It overwrites the coder's output and scratch. */
bool sample_shrinks_with_zstd(struct coder *coder, const uint8_t *raw, size_t size);

#endif
