/* A trainer's state with one of every kind of memory, whose bytes all follow from a version number. */
#ifndef SUPPORT_GPU_MODEL_H
#define SUPPORT_GPU_MODEL_H

#include "s3ckpt.h"
#include "test/support/gpu.h"

enum model_part {
    PART_LARGE,   /* one dense tensor */
    PART_TINY,    /* many tensors of a few bytes */
    PART_COLUMNS, /* some columns of a wider matrix */
    PART_TRANSPOSED,
    PART_MANAGED,
    PART_LAST_GPU,   /* on the last GPU, with a stream of its own */
    PART_STATISTICS, /* S3CKPT_CAPTURE_NOW */
    PART_HOST,       /* pageable */
    PART_COUNT
};

struct model {
    s3ckpt_state *state;
    CUstream stream, last_stream;
    int last_gpu;
    int tiny_count;
    struct {
        void *data;
        size_t size;
    } parts[PART_COUNT];
};

/* GPU 0 must be current. `stream` is borrowed. */
void model_new(struct model *model, int gpus, size_t large_size, int tiny_count, CUstream stream);
void model_free(struct model *model);
/* Opens a root that knows the model's second stream. */
s3ckpt_status model_open(const struct model *model, s3ckpt_root **root, const char *url,
                         const s3ckpt_options *options, s3ckpt_error *error);

/* Changes what may change before the fence, and queues kernels that change the rest. */
void model_forward(const struct model *model, uint32_t version);
void model_update(const struct model *model, uint32_t version);
void model_set(const struct model *model, uint32_t version);

/*
 * The first part that is not of this version once the streams have run, or PART_COUNT. What lies between the
 * columns must be of version `gaps`.
 */
int model_first_wrong(const struct model *model, uint32_t version, uint32_t gaps);

/* A fresh root: in S3CKPT_TEST_S3 on real hardware if that is set, else a directory. Only one exists at a
 * time. */
const char *scratch_root(void);
void scratch_root_remove(void);

#endif
