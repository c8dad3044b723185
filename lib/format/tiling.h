/*
 * A tiling checks that boxes cover a region exactly once, in one pass and constant memory.
 *
 * Give every coordinate of every dimension a random number h, and a box the weight that is the product of
 * h(end) - h(start) over its dimensions. Weights add up as volumes do, so a tiling weighs what its region
 * weighs. Anything else differs by a non-zero polynomial of degree at most 8 in the h, which modulo the prime
 * 2^61 - 1 vanishes with a chance of under 2^-57.
 */
#ifndef FORMAT_TILING_H
#define FORMAT_TILING_H

#include "format/box.h"

struct tiling {
    int ndim;
    struct box region;
    uint64_t seed, weight;
};

void tiling_begin(struct tiling *tiling, int ndim, const struct box *region);
/* Counts the part of the box that lies in the region. Returns false if no part does. */
bool tiling_add(struct tiling *tiling, const struct box *box);
bool tiling_exact(const struct tiling *tiling);

#endif
