#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/size.h"
#include "files/numbers.h"

enum { BATCH = 1024 };

/* A long double holds the square of any double, and makes the order in which chunks arrive negligible. */
struct totals {
    long double squares, sum;
    uint64_t nans, infinities;
};

struct norm_sum {
    s3ckpt_dtype dtype;
    pthread_mutex_t lock;
    struct totals totals;
};

static int add_values(void *user, uint64_t offset, const void *data, size_t bytes)
{
    struct norm_sum *sum = user;
    size_t size = s3ckpt_dtype_size(sum->dtype), count = bytes / size;
    struct totals more = {0};
    (void)offset;
    for (size_t done = 0; done < count; done += BATCH) {
        double values[2 * BATCH];
        size_t widened =
            numbers_widen(values, (const char *)data + done * size, sum->dtype, MIN(count - done, BATCH));
        for (size_t i = 0; i < widened; i++) {
            if (isfinite(values[i])) {
                more.squares += (long double)values[i] * values[i];
                more.sum += values[i];
            } else if (isnan(values[i])) {
                more.nans++;
            } else {
                more.infinities++;
            }
        }
    }
    LOCKED(&sum->lock);
    sum->totals.squares += more.squares;
    sum->totals.sum += more.sum;
    sum->totals.nans += more.nans;
    sum->totals.infinities += more.infinities;
    return 0;
}

s3ckpt_status s3ckpt_checkpoint_norms(s3ckpt_checkpoint *checkpoint, const s3ckpt_entry *const *tensors,
                                      size_t count, s3ckpt_norms *norms, s3ckpt_error *error)
{
    if (!checkpoint || (count && (!tensors || !norms)))
        return fail(error, S3CKPT_INVALID, "s3ckpt_checkpoint_norms needs a checkpoint and both arrays");
    for (size_t i = 0; i < count; i++)
        if (!tensors[i] || tensors[i]->kind != S3CKPT_KIND_TENSOR || tensors[i]->per_rank)
            return fail(error, S3CKPT_INVALID, "entry %zu is not a tensor that all ranks share", i);

    s3ckpt_state *state = NULL;
    struct norm_sum *sums = calloc(MAX(count, 1), sizeof *sums);
    s3ckpt_status status = sums && s3ckpt_state_new(&state) == S3CKPT_OK ? S3CKPT_OK : fail_memory(error);
    for (size_t i = 0; status == S3CKPT_OK && i < count; i++) {
        sums[i] = (struct norm_sum){.dtype = tensors[i]->dtype, .lock = PTHREAD_MUTEX_INITIALIZER};
        s3ckpt_io io = S3CKPT_IO_CALLBACKS(.user = &sums[i], .write = add_values);
        s3ckpt_tensor tensor = S3CKPT_TENSOR(.io = &io, .dtype = tensors[i]->dtype, .ndim = tensors[i]->ndim);
        memcpy(tensor.shape, tensors[i]->shape, sizeof tensor.shape);
        s3ckpt_add_tensor(state, tensors[i]->name, &tensor);
    }
    if (status == S3CKPT_OK)
        status = s3ckpt_checkpoint_read(checkpoint, state, NULL, error);
    for (size_t i = 0; status == S3CKPT_OK && i < count; i++) {
        const struct totals *totals = &sums[i].totals;
        norms[i] = (s3ckpt_norms){(double)sqrtl(totals->squares), (double)totals->sum, totals->nans,
                                  totals->infinities};
    }
    s3ckpt_state_free(state);
    free(sums);
    return status;
}
