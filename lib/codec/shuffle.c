/* These loops are written for the compiler to vectorise, which gcc does at -O2 only when told to. */
#ifndef __clang__
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic")
#endif

#include "codec/shuffle.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored elements are little-endian");

#ifdef __clang__
#define NO_OVERLAP _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define NO_OVERLAP _Pragma("GCC ivdep")
#endif
#define UNROLLED _Pragma("GCC unroll 8")

#define DEFINE_PORTABLE(bits)                                                                                \
    static void split##bits(const uint8_t *raw, size_t count, uint8_t *const planes[])                       \
    {                                                                                                        \
        uint8_t *to[bits / 8];                                                                               \
        memcpy(to, planes, sizeof to);                                                                       \
        NO_OVERLAP for (size_t i = 0; i < count; i++)                                                        \
        {                                                                                                    \
            uint##bits##_t value;                                                                            \
            memcpy(&value, raw + i * sizeof value, sizeof value);                                            \
            value = (uint##bits##_t)(value << 1 | value >> (bits - 1));                                      \
            UNROLLED for (size_t p = 0; p < sizeof value; p++) to[p][i] = (uint8_t)(value >> 8 * p);         \
        }                                                                                                    \
    }                                                                                                        \
    static void join##bits(const uint8_t *const planes[], size_t count, uint8_t *raw)                        \
    {                                                                                                        \
        const uint8_t *from[bits / 8];                                                                       \
        memcpy(from, planes, sizeof from);                                                                   \
        NO_OVERLAP for (size_t i = 0; i < count; i++)                                                        \
        {                                                                                                    \
            uint##bits##_t value = 0;                                                                        \
            UNROLLED for (size_t p = 0; p < sizeof value; p++) value |=                                      \
                (uint##bits##_t)((uint##bits##_t)from[p][i] << 8 * p);                                       \
            value = (uint##bits##_t)(value >> 1 | value << (bits - 1));                                      \
            memcpy(raw + i * sizeof value, &value, sizeof value);                                            \
        }                                                                                                    \
    }

DEFINE_PORTABLE(16)
DEFINE_PORTABLE(32)
DEFINE_PORTABLE(64)

void shuffle_split(size_t width, const uint8_t *raw, size_t count, uint8_t *const planes[])
{
    (width == 2 ? split16 : width == 4 ? split32 : split64)(raw, count, planes);
}

void shuffle_join(size_t width, const uint8_t *const planes[], size_t count, uint8_t *raw)
{
    (width == 2 ? join16 : width == 4 ? join32 : join64)(planes, count, raw);
}
