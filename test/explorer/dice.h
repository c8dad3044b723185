/* The one source of chance in a history. Everything that varies is drawn here, so a seed replays it. */
#ifndef EXPLORER_DICE_H
#define EXPLORER_DICE_H

#include <stdbool.h>
#include <stdint.h>

void dice_seed(uint64_t seed);
uint64_t dice_bits(void);
/* From 0 to count - 1. */
int dice_below(int count);
bool dice_chance(double probability);
/* Between two positive bounds, with each order of magnitude equally likely. */
double dice_scale(double least, double most);

#define DICE_PICK(type, ...)                                                                                 \
    (((const type[]){__VA_ARGS__})[dice_below(sizeof((const type[]){__VA_ARGS__}) / sizeof(type))])

#endif
