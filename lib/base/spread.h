/* A spread summarises one figure across the ranks. */
#ifndef BASE_SPREAD_H
#define BASE_SPREAD_H

#include "s3ckpt.h"

/* Takes one value for each rank, and sorts them in place. `count` must be at least 1. */
s3ckpt_spread spread_of(double *values, size_t count);

#endif
