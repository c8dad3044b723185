/* CODEC_PLANES stores byte p of every float together, as plane p. docs/codecs.md gives the layout. */
#ifndef CODEC_PLANES_H
#define CODEC_PLANES_H

#include "codec/coder.h"

/* Chunks store these numbers, so they must never change. */
enum plane_mode { PLANE_RAW, PLANE_CONSTANT, PLANE_ZSTD, PLANE_SEVEN_BITS };

/* `width` is 1, 2, 4 or 8. Returns the size of *stored, or 0 if the chunk would not shrink. */
size_t planes_encode(struct coder *coder, size_t width, const uint8_t *raw, size_t size, const void **stored);
s3ckpt_status planes_decode(struct coder *coder, const uint8_t *stored, size_t stored_size, uint8_t *raw,
                            size_t size);

#endif
