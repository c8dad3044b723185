/* The values of stored elements, which may lie unaligned. */
#ifndef FILES_NUMBERS_H
#define FILES_NUMBERS_H

#include "s3ckpt.h"

/* Whether a change of dtype applies to it. Scales (E8M0), packed and complex values keep their type. */
bool numbers_convertible(s3ckpt_dtype dtype);

/* To S3CKPT_F32, S3CKPT_BF16 or S3CKPT_F16, as PyTorch does: through fp32, to nearest, ties to even. */
void numbers_convert(void *to, s3ckpt_dtype to_dtype, const void *from, s3ckpt_dtype from_dtype,
                     size_t count);

/* Writes the value of each element, or two for a complex or packed one. Returns how many it wrote. */
size_t numbers_widen(double *to, const void *from, s3ckpt_dtype dtype, size_t count);

#endif
