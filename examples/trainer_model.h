/* A network with one hidden layer, which learns a smooth function of eight numbers. */
#ifndef TRAINER_MODEL_H
#define TRAINER_MODEL_H

#include <stdint.h>

enum { INPUTS = 8, HIDDEN = 250 };

/* Where each parameter starts in the one flat array that holds them all. */
enum { W1 = 0, B1 = W1 + HIDDEN * INPUTS, W2 = B1 + HIDDEN, B2 = W2 + HIDDEN, WEIGHTS = B2 + 1 };

struct parameter {
    const char *name;
    int start, count, ndim;
    int64_t shape[2];
};

enum { PARAMETERS = 4 };
extern const struct parameter parameters[PARAMETERS];

void model_init(float weights[WEIGHTS]);
/* Returns the squared error on one sample of an endless data set, and sets its gradient. */
float model_gradient(const float weights[WEIGHTS], int64_t sample, float gradient[WEIGHTS]);
/* The mean squared error on samples that are never trained on. */
double model_test_loss(const float weights[WEIGHTS]);
uint64_t model_checksum(const float weights[WEIGHTS]);

/* A frozen table of bf16 embeddings is never trained or used. It only gives a checkpoint a realistic size. */
enum { TABLE_COLUMNS = 1024, TABLE_ROWS_PER_MIB = 512 };
void table_init(uint16_t *table, int64_t first_row, int64_t rows);

#endif
