/* CODEC_PLANES: floats as byte planes, each stored in its own way. docs/codecs.md gives the layout. */
#ifndef CODEC_PLANES_H
#define CODEC_PLANES_H

#include "codec/coder.h"

/* The numbers are stored. */
enum plane_mode { PLANE_RAW, PLANE_CONSTANT, PLANE_ZSTD, PLANE_SEVEN_BITS };

/* `width` is 1, 2, 4 or 8. Returns the size at *stored, or 0 where planes would not be shorter. */
size_t planes_encode(struct coder *coder, size_t width, const uint8_t *raw, size_t size, const void **stored);
s3ckpt_status planes_decode(struct coder *coder, const uint8_t *stored, size_t stored_size, uint8_t *raw,
                            size_t size);

#endif
