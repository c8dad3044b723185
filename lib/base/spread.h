/* Summing up one figure across the ranks. */
#ifndef BASE_SPREAD_H
#define BASE_SPREAD_H

#include "s3ckpt.h"

/* Takes one value a rank, at least one, and sorts them. */
s3ckpt_spread spread_of(double *values, size_t count);

#endif
