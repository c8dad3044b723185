#include "codec/crc64.h"

#include <isa-l/crc64.h>

/* Polynomials are bit-reflected: the top bit is x^0. */
#define POLYNOMIAL UINT64_C(0xc96c5795d7870f42)
#define X_TO_THE_8 (UINT64_C(1) << 55)

uint64_t crc64(uint64_t crc, const void *data, size_t size)
{
    return crc64_ecma_refl(crc, data, size);
}

static uint64_t multiply(uint64_t a, uint64_t b)
{
    uint64_t product = 0;
    for (; a; a <<= 1) {
        product ^= b & -(a >> 63);
        b = (b >> 1) ^ (POLYNOMIAL & -(b & 1));
    }
    return product;
}

uint64_t crc64_join(uint64_t first, uint64_t second, uint64_t second_size)
{
    for (uint64_t shift = X_TO_THE_8; first && second_size; second_size >>= 1) {
        if (second_size & 1)
            first = multiply(first, shift);
        shift = multiply(shift, shift);
    }
    return first ^ second;
}
