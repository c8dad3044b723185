#include "test/explorer/dice.h"

#include <math.h>

#include "base/random.h"

static uint64_t counter;

void dice_seed(uint64_t seed)
{
    counter = hash_mix(seed);
}

uint64_t dice_bits(void)
{
    counter += UINT64_C(0x9e3779b97f4a7c15);
    return hash_mix(counter);
}

static double unit(void)
{
    return (double)(dice_bits() >> 11) * 0x1p-53;
}

int dice_below(int count)
{
    return (int)(dice_bits() % (uint64_t)count);
}

bool dice_chance(double probability)
{
    return unit() < probability;
}

double dice_scale(double least, double most)
{
    return least * pow(most / least, unit());
}
