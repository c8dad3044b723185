/*
 * One rank's part of a small checkpoint as a trainer would save it, with every kind of entry.
 *
 *     save_sample ROOT STEP RANK WORLD_SIZE RUN_ID [FILE_NAME]...
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "s3ckpt.h"

enum { ROWS = 6, COLUMNS = 10, FIXED_ARGUMENTS = 6 };

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

static void add_text(s3ckpt_state *state, const char *name, s3ckpt_kind kind, char *text)
{
    s3ckpt_add_blob(state, name, &S3CKPT_BLOB(.data = text, .length = strlen(text), .kind = kind));
}

static void describe(s3ckpt_state *state, int rank, int world_size)
{
    static float counting[ROWS * COLUMNS];
    static double complex_pair[] = {1, -2, 3, -4};
    static int64_t steps = 7, seed;
    static uint8_t mask[] = {1, 0, 1};
    for (int i = 0; i < ROWS * COLUMNS; i++)
        counting[i] = (float)i;
    seed = 100 + rank;

    int64_t columns = COLUMNS / world_size, share = ROWS * COLUMNS / world_size;
    s3ckpt_add_tensor(state, "model/layer.weight",
                      &S3CKPT_TENSOR(.data = counting + rank * columns, .dtype = S3CKPT_F32, .ndim = 2,
                                     .shape = {ROWS, COLUMNS}, .offset = S3CKPT_DIMS(0, rank * columns),
                                     .extent = S3CKPT_DIMS(ROWS, columns),
                                     .strides = S3CKPT_DIMS(COLUMNS, 1)));
    s3ckpt_add_tensor(state, "optimizer/state/#0/exp_avg",
                      &S3CKPT_TENSOR(.data = counting + rank * share, .dtype = S3CKPT_F32, .ndim = 2,
                                     .shape = {ROWS, COLUMNS}, .flat = S3CKPT_RANGE(rank * share, share)));
    s3ckpt_add_tensor(state, "seed",
                      &S3CKPT_TENSOR(.data = &seed, .dtype = S3CKPT_I64, .flags = S3CKPT_PER_RANK));
    if (rank != 0)
        return;
    s3ckpt_add_tensor(state, "model/mask",
                      &S3CKPT_TENSOR(.data = mask, .dtype = S3CKPT_BOOL, .ndim = 1, .shape = {3}));
    s3ckpt_add_tensor(state, "optimizer/state/#0/step", &S3CKPT_TENSOR(.data = &steps, .dtype = S3CKPT_I64));
    s3ckpt_add_tensor(state, "phase",
                      &S3CKPT_TENSOR(.data = complex_pair, .dtype = S3CKPT_C128, .ndim = 1, .shape = {2}));
    s3ckpt_add_int(state, "epoch", &steps);
    add_text(state, "schedule/a%2Fb", S3CKPT_KIND_VALUE, "{\"lr\": [0.1, null]}");
    add_text(state, "loader", S3CKPT_KIND_BLOB, "position 12");
    add_text(state, ".s3ckpt/other", S3CKPT_KIND_BLOB, "bookkeeping");
}

int main(int count, char **arguments)
{
    if (count < FIXED_ARGUMENTS)
        return 2;
    int rank = number(arguments[3]), world_size = number(arguments[4]);
    s3ckpt_state *state;
    if (s3ckpt_state_new(&state) != S3CKPT_OK)
        return 1;
    describe(state, rank, world_size);
    for (int i = FIXED_ARGUMENTS; i < count; i++)
        add_text(state, arguments[i], S3CKPT_KIND_FILE, "{}");

    s3ckpt_root *root;
    s3ckpt_error error;
    s3ckpt_status status =
        s3ckpt_open(&root, arguments[1],
                    &S3CKPT_OPTIONS(.rank = rank, .world_size = world_size, .run_id = arguments[5]), &error);
    if (status == S3CKPT_OK) {
        status = s3ckpt_save(root, number(arguments[2]), state, NULL, &S3CKPT_SAVE_OPTIONS(.blocking = true),
                             NULL, &error);
        s3ckpt_close(root, NULL);
    }
    s3ckpt_state_free(state);
    if (status != S3CKPT_OK)
        fprintf(stderr, "%s\n", error.message);
    return status != S3CKPT_OK;
}
