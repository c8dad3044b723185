/* Finds the group of a strip in which a class's member lies, in plain C. Define TARGET first, and also
 * group_of(before, rank), which gives the last group that has at most `rank` members before it. */
#ifndef CODEC_DELTA_TALLY_H
#define CODEC_DELTA_TALLY_H

#include "codec/delta_path.h"

/* A tally counts a class's members in a strip, and in the groups before each of its groups. */
struct tally {
    uint16_t before[READ_GROUPS];
    uint32_t total;
};

static INLINE struct tally tally_of(const uint64_t *masks)
{
    struct tally tally;
    uint32_t total = 0;
    UNROLLED for (size_t g = 0; g < READ_GROUPS; g++)
    {
        tally.before[g] = (uint16_t)total;
        total += (uint32_t)__builtin_popcountll(masks[g]);
    }
    tally.total = total;
    return tally;
}

/*
 * Takes RANKS_AT_ONCE ascending ranks, and returns how many of them lie in the strip, before which the class
 * has `passed` members. For each of those it writes a spot, which is `first`, plus 64 times the number of its
 * group, plus its rank within that group. It may clobber RANKS_AT_ONCE spots.
 */
static INLINE size_t locate(const struct tally *tally, const uint32_t *ranks, uint32_t passed, uint16_t first,
                            uint16_t *spots)
{
    size_t found = 0;
    for (uint32_t rank; found < RANKS_AT_ONCE && (rank = ranks[found] - passed) < tally->total; found++) {
        size_t group = group_of(tally->before, (uint16_t)rank);
        spots[found] = (uint16_t)(first + group * GROUP_ELEMENTS + rank - tally->before[group]);
    }
    return found;
}

#endif
