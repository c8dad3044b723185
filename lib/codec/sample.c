#include "codec/sample.h"

#include <math.h>

#include "base/random.h"
#include "base/size.h"
#include "codec/shuffle.h"

#define SAMPLE_ELEMENTS 1024
#define SHORT_RUN 16
#define WINDOWS 16
#define WINDOW_BYTES KIB

/* Coding a byte or a symbol is worth the time only if it saves at least this many bits. */
#define WORTHWHILE_BITS 0.4f

/* Puts piece i at a pseudo-random place in the i-th share, so that no row length lines up with the pieces. */
static size_t piece_start(size_t i, size_t pieces, size_t piece_size, size_t total)
{
    size_t share = total / pieces;
    return i * share + hash_mix(i + 1) % (share - piece_size + 1);
}

/* Copies the elements to look at, and returns how many they are. */
static size_t take_sample(size_t width, const uint8_t *raw, size_t count, uint8_t *sample)
{
    if (count <= SAMPLE_ELEMENTS) {
        memcpy(sample, raw, count * width);
        return count;
    }
    /*
     * The elements of a row share their scale, so many short runs tell most. Each costs a miss of the cache.
     */
    size_t run = width < 4 ? 2 * SHORT_RUN : SHORT_RUN, runs = SAMPLE_ELEMENTS / run;
    const uint8_t *starts[SAMPLE_ELEMENTS / SHORT_RUN];
    for (size_t i = 0; i < runs; i++) {
        starts[i] = raw + piece_start(i, runs, run, count) * width;
        __builtin_prefetch(starts[i]);
        __builtin_prefetch(starts[i] + run * width - 1);
    }
    for (size_t i = 0; i < runs; i++)
        memcpy(sample + i * run * width, starts[i], run * width);
    return SAMPLE_ELEMENTS;
}

/* ---- CODEC_EXPONENTS ---- */

/* Weights count elements of the sample, and costs count bits, both in units of 1/ONE. */
enum { ONE = 64, LEVEL_TIME_COST = ONE / 16 };

enum { RANKS = LEVELS_MAX * ((1 << CODE_BITS_MAX) - 1) };

/* The symbols that can get a code, most common first. */
struct symbol_ranking {
    uint8_t symbols[RANKS];
    uint32_t weight_from[RANKS + 1]; /* Entry r weighs every symbol except the first r. */
};

static struct symbol_ranking rank_symbols(const uint16_t counts[256])
{
    struct symbol_ranking ranking = {0};
    uint32_t sorted[RANKS + 1] = {0}, weight = 0; /* An entry has a weight above its symbol. */
    for (unsigned symbol = 256, found = 0; symbol--;) {
        /* Each smaller exponent is about half as common, which tells of those too rare for the sample. */
        weight = counts[symbol] ? counts[symbol] * (uint32_t)ONE : MIN(weight, ONE) / 2;
        if (!weight)
            continue;
        ranking.weight_from[0] += weight;
        size_t rank = MIN(found, RANKS);
        for (found++; rank && sorted[rank - 1] >> 8 < weight; rank--)
            sorted[rank] = sorted[rank - 1];
        sorted[rank] = weight << 8 | symbol;
    }
    for (size_t rank = 0; rank < RANKS; rank++) {
        ranking.symbols[rank] = (uint8_t)sorted[rank];
        ranking.weight_from[rank + 1] = ranking.weight_from[rank] - (sorted[rank] >> 8);
    }
    return ranking;
}

/* Moves the first symbols to a level, but passes over those whose low four bits the level already has. */
static void fill_level(struct code_level *level, uint8_t symbols[RANKS])
{
    unsigned low_bits_taken = 0;
    for (size_t code = 0; code + 1 < 1U << level->bits; code++) {
        size_t rank = 0;
        while (rank + 1 < RANKS && low_bits_taken >> symbols[rank] % TABLE_SIZE & 1)
            rank++;
        level->symbols[code] = symbols[rank];
        low_bits_taken |= 1U << symbols[rank] % TABLE_SIZE;
        memmove(symbols + rank, symbols + rank + 1, RANKS - 1 - rank);
    }
}

struct level_widths {
    uint32_t cost;
    uint8_t bits[LEVELS_MAX]; /* The list ends early at a 0. */
};

/* Finds the cheapest widths for the levels from `level` on, when earlier ones have coded `rank` symbols. */
static struct level_widths choose_widths(const struct symbol_ranking *ranking, size_t level, size_t rank)
{
    uint32_t weight = ranking->weight_from[rank];
    struct level_widths best = {.cost = weight * 8 * ONE};
    for (uint8_t bits = 1; level < LEVELS_MAX && weight && bits <= CODE_BITS_MAX; bits++) {
        struct level_widths widths = choose_widths(ranking, level + 1, rank + (1U << bits) - 1);
        /* On average, half a group of each block is padding. */
        uint32_t padding = ranking->weight_from[0] * (GROUP_ELEMENTS / 2) / BLOCK_ELEMENTS;
        widths.cost += (weight + padding) * (bits * (uint32_t)ONE + LEVEL_TIME_COST);
        widths.bits[level] = bits;
        if (widths.cost < best.cost)
            best = widths;
    }
    return best;
}

/* The bits above the element belong to its neighbours, or to the spare bytes after the sample. */
static uint32_t word_at(const uint8_t *sample, size_t width, size_t i)
{
    uint32_t word;
    memcpy(&word, sample + i * width, sizeof word);
    return word;
}

/* True if the lowest bits of the mantissas agree at least twice as often as noise does. */
static bool mantissas_repeat(const uint8_t *sample, size_t width, size_t count, unsigned mantissa_bits)
{
    enum { ENOUGH = 256 };
    uint16_t counts[256] = {0};
    size_t values = (size_t)1 << MIN(mantissa_bits, 8), taken = 0, equal_pairs = 0;
    for (size_t i = 0; i < count; i += MAX(count / ENOUGH, 1), taken++)
        equal_pairs += counts[word_at(sample, width, i) & (values - 1)]++;
    return equal_pairs * values > taken * (taken - 1);
}

struct exponent_sample sample_exponents(struct float_format format, const uint8_t *raw, size_t count)
{
    uint8_t sample[(SAMPLE_ELEMENTS + 1) * sizeof(uint32_t)];
    count = take_sample(format.width, raw, count, sample);
    memset(sample + count * format.width, 0, sizeof(uint32_t));
    unsigned sign_bit = 8U * format.width - 1, mantissa_bits = sign_bit - format.exponent_bits;
    bool any_negative = false;
    for (size_t i = 0; i < count && !any_negative; i++)
        any_negative = word_at(sample, format.width, i) >> sign_bit & 1;
    /*
     * If no value is negative, the symbol takes in the sign and leaves out the exponent's noisy lowest bit.
     */
    unsigned rotation = mantissa_bits + !any_negative, symbol_mask = (1U << format.exponent_bits) - 1;
    struct exponent_code code = {
        .width = format.width, .rotation = (uint8_t)rotation, .symbol_bits = format.exponent_bits};
    uint16_t symbol_counts[256] = {0};
    for (size_t i = 0; i < count; i++)
        symbol_counts[word_at(sample, format.width, i) >> rotation & symbol_mask]++;

    struct symbol_ranking ranking = rank_symbols(symbol_counts);
    struct level_widths widths = choose_widths(&ranking, 0, 0);
    for (; code.level_count < LEVELS_MAX && widths.bits[code.level_count]; code.level_count++) {
        code.levels[code.level_count].bits = widths.bits[code.level_count];
        fill_level(&code.levels[code.level_count], ranking.symbols);
    }
    float bits = (float)widths.cost / (float)ranking.weight_from[0] / ONE;
    return (struct exponent_sample){code, bits < (float)code.symbol_bits - WORTHWHILE_BITS,
                                    mantissas_repeat(sample, format.width, count, mantissa_bits)};
}

/* ---- CODEC_PLANES and CODEC_ZSTD ---- */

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
    size_t run_bytes = SHORT_RUN * width, flat_runs = 0;
    count = take_sample(width, raw, count, sample);
    raw = sample;
    size_t runs = count / SHORT_RUN;
    for (size_t i = 0; i < runs; i++)
        flat_runs += all_same(raw + i * run_bytes, run_bytes, width);
    for (size_t p = 0; p < PLANES_MAX; p++)
        planes[p] = split[p];
    if (width > 1)
        shuffle_split(width, raw, count, planes);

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
