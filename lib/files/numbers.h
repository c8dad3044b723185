/* These functions convert a tensor's elements to another dtype, or to doubles. They may be unaligned. */
#ifndef FILES_NUMBERS_H
#define FILES_NUMBERS_H

#include "s3ckpt.h"

/* True if an export can convert this dtype. Scales (E8M0), packed and complex values keep their type. */
bool numbers_convertible(s3ckpt_dtype dtype);

/* Converts to fp32, bf16 or fp16 as PyTorch does: through fp32, to nearest, with ties to even. */
void numbers_convert(void *to, s3ckpt_dtype to_dtype, const void *from, s3ckpt_dtype from_dtype,
                     size_t count);

/* Writes the value of each element, or two for a complex or packed one. Returns how many it wrote. */
size_t numbers_widen(double *to, const void *from, s3ckpt_dtype dtype, size_t count);

#endif
