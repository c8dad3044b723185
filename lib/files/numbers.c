#include "files/numbers.h"

#include <math.h>
#include <string.h>

#include "base/size.h"

enum { BATCH = 1024 };

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Decodes a finite float that has a sign, and an exponent and a mantissa of these widths. */
static inline float small_float(uint32_t bits, unsigned exponent_bits, unsigned mantissa_bits, uint32_t bias)
{
    uint32_t mantissa = bits & ((1U << mantissa_bits) - 1);
    uint32_t exponent = (bits >> mantissa_bits) & ((1U << exponent_bits) - 1);
    float size = exponent ? float_of((exponent + 127 - bias) << 23 | mantissa << (23 - mantissa_bits))
                          : (float)mantissa * float_of((128 - bias - mantissa_bits) << 23);
    return float_of(bits_of(size) | (bits >> (exponent_bits + mantissa_bits)) << 31);
}

static inline float from_f16(uint32_t bits)
{
    if ((bits & 0x7c00) == 0x7c00)
        return float_of((bits >> 15) << 31 | 0x7f800000 | (bits & 0x3ff) << 13);
    return small_float(bits, 5, 10, 15);
}

static float from_f8(uint32_t bits, s3ckpt_dtype dtype)
{
    switch (dtype) {
    case S3CKPT_F8_E4M3:
        return (bits & 0x7f) == 0x7f ? NAN : small_float(bits, 4, 3, 7);
    case S3CKPT_F8_E4M3_FNUZ:
        return bits == 0x80 ? NAN : small_float(bits, 4, 3, 8);
    case S3CKPT_F8_E5M2_FNUZ:
        return bits == 0x80 ? NAN : small_float(bits, 5, 2, 16);
    case S3CKPT_F8_E8M0:
        return bits == 0xff ? NAN : ldexpf(1, (int)bits - 127);
    default:
        return from_f16(bits << 8);
    }
}

static inline uint16_t to_bf16(float value)
{
    uint32_t bits = bits_of(value);
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

static inline uint16_t to_f16(float value)
{
    uint32_t sign = (bits_of(value) >> 16) & 0x8000, size = bits_of(value) & 0x7fffffff, half;
    if (size >= 0x47800000) {
        half = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (size >= 0x38800000) {
        half = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
    } else {
        /* Floats from 0.5 up are as far apart as subnormal halves, so the addition does the rounding. */
        half = bits_of(float_of(size) + 0.5F) - bits_of(0.5F);
    }
    return (uint16_t)(sign | half);
}

/* Sets to[i] to `expression` of x, for each element x of the C type. */
#define EACH(type, expression)                                                                               \
    for (size_t i = 0; i < count; i++) {                                                                     \
        type x;                                                                                              \
        memcpy(&x, (const char *)from + i * sizeof x, sizeof x);                                             \
        to[i] = (expression);                                                                                \
    }                                                                                                        \
    break

static void to_floats(float *to, const void *from, s3ckpt_dtype dtype, size_t count)
{
    switch (dtype) {
    case S3CKPT_F64:
        EACH(double, (float)x);
    case S3CKPT_F32:
        EACH(float, x);
    case S3CKPT_BF16:
        EACH(uint16_t, float_of((uint32_t)x << 16));
    case S3CKPT_F16:
        EACH(uint16_t, from_f16(x));
    default:
        EACH(uint8_t, from_f8(x, dtype));
    }
}

static void to_halves(uint16_t *to, const float *from, s3ckpt_dtype dtype, size_t count)
{
    switch (dtype) {
    case S3CKPT_BF16:
        EACH(float, to_bf16(x));
    default:
        EACH(float, to_f16(x));
    }
}

bool numbers_convertible(s3ckpt_dtype dtype)
{
    return dtype == S3CKPT_F64 || dtype == S3CKPT_F32 || dtype == S3CKPT_F16 || dtype == S3CKPT_BF16 ||
           (dtype >= S3CKPT_F8_E4M3 && dtype <= S3CKPT_F8_E5M2_FNUZ);
}

void numbers_convert(void *to, s3ckpt_dtype to_dtype, const void *from, s3ckpt_dtype from_dtype, size_t count)
{
    size_t from_size = s3ckpt_dtype_size(from_dtype), to_size = s3ckpt_dtype_size(to_dtype);
    for (size_t done = 0; done < count; done += BATCH) {
        float floats[BATCH];
        uint16_t halves[BATCH];
        size_t batch = MIN(count - done, BATCH);
        to_floats(floats, (const char *)from + done * from_size, from_dtype, batch);
        if (to_dtype != S3CKPT_F32)
            to_halves(halves, floats, to_dtype, batch);
        memcpy((char *)to + done * to_size, to_dtype == S3CKPT_F32 ? (void *)floats : halves,
               batch * to_size);
    }
}

static void widen_real(double *to, const void *from, s3ckpt_dtype dtype, size_t count)
{
    switch (dtype) {
    case S3CKPT_BOOL:
        EACH(uint8_t, x != 0);
    case S3CKPT_U8:
        EACH(uint8_t, x);
    case S3CKPT_U16:
        EACH(uint16_t, x);
    case S3CKPT_U32:
        EACH(uint32_t, x);
    case S3CKPT_U64:
        EACH(uint64_t, (double)x);
    case S3CKPT_I8:
        EACH(int8_t, x);
    case S3CKPT_I16:
        EACH(int16_t, x);
    case S3CKPT_I32:
        EACH(int32_t, x);
    case S3CKPT_I64:
        EACH(int64_t, (double)x);
    case S3CKPT_F64:
    case S3CKPT_C128:
        EACH(double, x);
    case S3CKPT_F32:
    case S3CKPT_C64:
        EACH(float, x);
    case S3CKPT_F16:
    case S3CKPT_C32:
        EACH(uint16_t, from_f16(x));
    case S3CKPT_BF16:
        EACH(uint16_t, float_of((uint32_t)x << 16));
    default:
        EACH(uint8_t, from_f8(x, dtype));
    }
}

size_t numbers_widen(double *to, const void *from, s3ckpt_dtype dtype, size_t count)
{
    if (dtype == S3CKPT_F4_E2M1_X2) {
        for (size_t i = 0; i < 2 * count; i++)
            to[i] = small_float((uint32_t)(((const uint8_t *)from)[i / 2] >> (i % 2 * 4)) & 15, 2, 1, 1);
        return 2 * count;
    }
    if (dtype == S3CKPT_C32 || dtype == S3CKPT_C64 || dtype == S3CKPT_C128)
        count *= 2;
    widen_real(to, from, dtype, count);
    return count;
}
