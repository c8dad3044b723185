#include "codec/sample.h"

#include <math.h>

#include "base/random.h"
#include "base/size.h"

#define RUNS 64
#define RUN_ELEMENTS 16
#define SAMPLE_ELEMENTS (RUNS * RUN_ELEMENTS)
#define WINDOWS 16
#define WINDOW_BYTES KIB

/* Huffman coding is worth its time only if it saves at least this many bits of each byte. */
#define WORTHWHILE_BITS 0.4f

/* Puts piece i at a pseudo-random place in the i-th share, so that no row length lines up with the pieces. */
static size_t piece_start(size_t i, size_t pieces, size_t piece_size, size_t total)
{
    size_t share = total / pieces;
    return i * share + hash_mix(i + 1) % (share - piece_size + 1);
}

static enum plane_plan plan_plane(const uint8_t *plane, size_t count)
{
    uint16_t counts[256] = {0};
    unsigned any_bits = 0, kinds = 0, most = 0;
    for (size_t i = 0; i < count; i++) {
        counts[plane[i]]++;
        any_bits |= plane[i];
    }
    float weighted = 0, n = (float)count;
    for (size_t symbol = 0; symbol < COUNT_OF(counts); symbol++) {
        kinds += counts[symbol] > 0;
        most = MAX(most, counts[symbol]);
        if (counts[symbol] > 1)
            weighted += (float)counts[symbol] * log2f(counts[symbol]);
    }
    /* A Huffman code spends at least a bit on each byte. */
    if (most > count - count / 16)
        return PLAN_CODE_REPEATS;
    /* The last term is the Miller-Madow correction: a small sample underestimates entropy. */
    float entropy = log2f(n) - weighted / n + (float)(kinds - 1) / (2 * n * (float)M_LN2);
    bool low_bit_unused = !(any_bits & 1);
    if (entropy < (low_bit_unused ? 7.f : 8.f) - WORTHWHILE_BITS)
        return PLAN_CODE_SYMBOLS;
    return low_bit_unused ? PLAN_DROP_LOW_BIT : PLAN_KEEP;
}

bool sample_planes(size_t width, const uint8_t *raw, size_t count, enum plane_plan plans[])
{
    uint8_t sample[SAMPLE_ELEMENTS * PLANES_MAX], split[PLANES_MAX][SAMPLE_ELEMENTS], *planes[PLANES_MAX];
    size_t run_bytes = RUN_ELEMENTS * width, flat_runs = 0;
    if (count > SAMPLE_ELEMENTS) {
        for (size_t i = 0; i < RUNS; i++)
            memcpy(sample + i * run_bytes, raw + piece_start(i, RUNS, RUN_ELEMENTS, count) * width,
                   run_bytes);
        raw = sample;
        count = SAMPLE_ELEMENTS;
    }
    size_t runs = count / RUN_ELEMENTS;
    for (size_t i = 0; i < runs; i++)
        flat_runs += all_same(raw + i * run_bytes, run_bytes, width);
    for (size_t p = 0; p < PLANES_MAX; p++)
        planes[p] = split[p];
    if (width > 1)
        shuffle_split(shuffle_best(), width, raw, count, planes);

    bool any = false;
    for (size_t p = 0; p < width; p++) {
        /* Runs of one value come from masks, padding, and the moments of rows that never had a gradient. */
        plans[p] = flat_runs > runs / 16 ? PLAN_CODE_REPEATS : plan_plane(width > 1 ? planes[p] : raw, count);
        any |= plans[p] != PLAN_KEEP;
    }
    return any;
}

bool sample_shrinks_with_zstd(struct coder *coder, const uint8_t *raw, size_t size)
{
    size_t sample_size = WINDOWS * WINDOW_BYTES;
    if (size <= 2 * sample_size)
        return true;
    uint8_t *sample = coder_scratch(coder);
    if (!sample)
        return false;
    for (size_t i = 0; i < WINDOWS; i++)
        memcpy(sample + i * WINDOW_BYTES, raw + piece_start(i, WINDOWS, WINDOW_BYTES, size), WINDOW_BYTES);
    size_t compressed = coder_compress(coder, SEARCH_REPEATS, sample, sample_size, coder->output);
    return compressed && compressed < sample_size - sample_size / 32;
}
