#include "codec/crc32c.h"

#include <isa-l/crc.h>
#include <pthread.h>

#include "base/size.h"

/* Polynomials are bit-reflected: the top bit is x^0. */
#define POLYNOMIAL 0x82f63b78u
#define X_TO_THE_8 (1u << 23)

static uint32_t byte_shifts[64]; /* x^(8 * 2^i) */
static pthread_once_t prepared = PTHREAD_ONCE_INIT;

static uint32_t multiply(uint32_t a, uint32_t b)
{
    uint32_t product = 0;
    for (; a; a <<= 1) {
        product ^= b & -(a >> 31);
        b = (b >> 1) ^ (POLYNOMIAL & -(b & 1));
    }
    return product;
}

static void prepare(void)
{
    byte_shifts[0] = X_TO_THE_8;
    for (size_t i = 1; i < COUNT_OF(byte_shifts); i++)
        byte_shifts[i] = multiply(byte_shifts[i - 1], byte_shifts[i - 1]);
}

uint32_t crc32c(uint32_t crc, const void *data, size_t size)
{
    unsigned char *bytes = (unsigned char *)data;
    while (size) {
        size_t step = MIN(size, GIB); /* ISA-L takes an int */
        crc = ~crc32_iscsi(bytes, (int)step, ~crc);
        bytes += step;
        size -= step;
    }
    return crc;
}

uint32_t crc32c_join(uint32_t first, uint32_t second, uint64_t second_size)
{
    pthread_once(&prepared, prepare);
    for (size_t i = 0; second_size; i++, second_size >>= 1)
        if (second_size & 1)
            first = multiply(first, byte_shifts[i]);
    return first ^ second;
}
