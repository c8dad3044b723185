#include "trainer_model.h"

#include <math.h>
#include <stddef.h>
#include <string.h>

enum { TEST_SAMPLES = 256 };

const struct parameter parameters[PARAMETERS] = {
    {"hidden/weight", W1, B1 - W1, 2, {HIDDEN, INPUTS}},
    {"hidden/bias", B1, W2 - B1, 1, {HIDDEN}},
    {"output/weight", W2, B2 - W2, 2, {1, HIDDEN}},
    {"output/bias", B2, 1, 0, {0}},
};

/* Between -1 and 1, and always the same for the same number. */
static float noise(int64_t number)
{
    uint64_t x = (uint64_t)number * 0x9e3779b97f4a7c15U;
    for (int round = 0; round < 2; round++)
        x = (x ^ x >> 31) * 0xbf58476d1ce4e5b9U;
    return (float)(x >> 40) / (1 << 23) - 1;
}

void model_init(float weights[WEIGHTS])
{
    for (int i = 0; i < WEIGHTS; i++)
        weights[i] = noise(INT64_MIN + i) * (i < W2 ? 0.5F : 0.05F);
}

float model_gradient(const float weights[WEIGHTS], int64_t sample, float gradient[WEIGHTS])
{
    float x[INPUTS], hidden[HIDDEN];
    for (int i = 0; i < INPUTS; i++)
        x[i] = noise(sample * INPUTS + i);
    float miss = weights[B2] - (sinf(2 * x[0]) + x[1] * x[2] + fabsf(x[3]) - x[4] * x[4]);
    for (int h = 0; h < HIDDEN; h++) {
        float sum = weights[B1 + h];
        for (int i = 0; i < INPUTS; i++)
            sum += weights[W1 + h * INPUTS + i] * x[i];
        hidden[h] = fmaxf(sum, 0);
        miss += weights[W2 + h] * hidden[h];
    }

    gradient[B2] = 2 * miss;
    for (int h = 0; h < HIDDEN; h++) {
        gradient[W2 + h] = 2 * miss * hidden[h];
        gradient[B1 + h] = hidden[h] > 0 ? 2 * miss * weights[W2 + h] : 0;
        for (int i = 0; i < INPUTS; i++)
            gradient[W1 + h * INPUTS + i] = gradient[B1 + h] * x[i];
    }
    return miss * miss;
}

double model_test_loss(const float weights[WEIGHTS])
{
    float unused[WEIGHTS];
    double sum = 0;
    for (int i = 1; i <= TEST_SAMPLES; i++)
        sum += model_gradient(weights, -i, unused);
    return sum / TEST_SAMPLES;
}

uint64_t model_checksum(const float weights[WEIGHTS])
{
    uint64_t hash = 0xcbf29ce484222325U;
    for (size_t i = 0; i < WEIGHTS * sizeof *weights; i++)
        hash = (hash ^ ((const unsigned char *)weights)[i]) * 0x100000001b3U;
    return hash;
}

void table_init(uint16_t *table, int64_t first_row, int64_t rows)
{
    for (int64_t i = 0; i < rows * TABLE_COLUMNS; i++) {
        int64_t number = 2 * (first_row * TABLE_COLUMNS + i);
        float value = 0.03F * (noise(number) + noise(number + 1));
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        table[i] = (uint16_t)(bits >> 16);
    }
}
