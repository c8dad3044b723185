#include "format/tiling.h"

#include "base/random.h"

#define PRIME ((UINT64_C(1) << 61) - 1)

static uint64_t reduce(uint64_t value)
{
    value = (value & PRIME) + (value >> 61);
    return value >= PRIME ? value - PRIME : value;
}

static uint64_t weigh(const struct tiling *tiling, const struct box *box)
{
    uint64_t weight = 1;
    for (int d = 0; d < tiling->ndim; d++) {
        uint64_t seed = hash_mix(tiling->seed + (uint64_t)d);
        uint64_t start = reduce(hash_mix(seed + (uint64_t)box->offset[d]));
        uint64_t end = reduce(hash_mix(seed + (uint64_t)(box->offset[d] + box->extent[d])));
        unsigned __int128 product = (unsigned __int128)weight * reduce(end + PRIME - start);
        weight = reduce((uint64_t)(product & PRIME) + (uint64_t)(product >> 61));
    }
    return weight;
}

void tiling_begin(struct tiling *tiling, int ndim, const struct box *region)
{
    *tiling = (struct tiling){.ndim = ndim, .region = *region, .seed = random_u64()};
}

bool tiling_add(struct tiling *tiling, const struct box *box)
{
    struct box common;
    if (!box_intersect(tiling->ndim, &tiling->region, box, &common))
        return false;
    tiling->weight = reduce(tiling->weight + weigh(tiling, &common));
    return true;
}

bool tiling_exact(const struct tiling *tiling)
{
    return tiling->weight == weigh(tiling, &tiling->region);
}
