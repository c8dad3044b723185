#include "codec/crc32c.h"

#include <isa-l/crc.h>
#include <pthread.h>
#include <string.h>
#ifdef __x86_64__
#include <nmmintrin.h>
#endif

#include "base/size.h"

/* Polynomials are bit-reflected: the top bit is x^0. */
#define POLYNOMIAL 0x82f63b78u
#define X_TO_THE_8 (1u << 23)

static uint32_t byte_shifts[64]; /* Entry i is x^(8 * 2^i), which moves a checksum past 2^i bytes. */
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

uint32_t crc32c_preimage(uint32_t crc)
{
    uint32_t word = ~crc;
    for (int bit = 0; bit < 32; bit++) /* Each turn divides by x. */
        word = word >> 31 ? (word ^ POLYNOMIAL) << 1 | 1 : word << 1;
    return word;
}

#ifdef __x86_64__

enum { LANES = 4, LINE = 64, SHORTEST_LANE = 16 << 10, FETCH_AHEAD = 512 };

/* Reading four long streams from memory is about 1.5 times as fast as the short ones that ISA-L reads. */
__attribute__((target("sse4.2"))) static uint32_t in_lanes(const char *bytes, size_t lane_size)
{
    uint64_t lanes[LANES] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
    for (const char *line = bytes; line < bytes + lane_size; line += LINE) {
#pragma GCC unroll 4
        for (size_t i = 0; i < LANES; i++) {
            const char *at = line + i * lane_size;
            __builtin_prefetch((const void *)((uintptr_t)at + FETCH_AHEAD));
#pragma GCC unroll 8
            for (size_t done = 0; done < LINE; done += sizeof(uint64_t)) {
                uint64_t word;
                memcpy(&word, at + done, sizeof word);
                lanes[i] = _mm_crc32_u64(lanes[i], word);
            }
        }
    }
    uint32_t crc = 0;
    for (size_t i = 0; i < LANES; i++)
        crc = crc32c_join(crc, ~(uint32_t)lanes[i], lane_size);
    return crc;
}

uint32_t crc32c_uncached(const void *data, size_t size)
{
    size_t lane_size = size / LANES / LINE * LINE, done = lane_size * LANES;
    if (lane_size < SHORTEST_LANE || !__builtin_cpu_supports("sse4.2"))
        return crc32c(0, data, size);
    return crc32c(in_lanes(data, lane_size), (const char *)data + done, size - done);
}

#else
uint32_t crc32c_uncached(const void *data, size_t size)
{
    return crc32c(0, data, size);
}
#endif
