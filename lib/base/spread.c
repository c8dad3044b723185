#include "base/spread.h"

#include <math.h>

#include "base/size.h"

static int compare_values(const void *a, const void *b)
{
    return COMPARE(*(const double *)a, *(const double *)b);
}

s3ckpt_spread spread_of(double *values, size_t count)
{
    s3ckpt_spread spread = {0};
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        spread.mean += values[i] / (double)count;
        if (values[i] > values[spread.slowest_rank])
            spread.slowest_rank = (int)i;
    }
    for (size_t i = 0; i < count; i++)
        squares += (values[i] - spread.mean) * (values[i] - spread.mean);
    spread.deviation = sqrt(squares / (double)count);
    sort_items(values, count, sizeof *values, compare_values);
    spread.min = values[0];
    spread.max = values[count - 1];
    spread.median = (values[(count - 1) / 2] + values[count / 2]) / 2;
    return spread;
}
