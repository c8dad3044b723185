#include "test/support/gpu_model.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/random.h"

enum { ROWS = 300, COLUMNS = 70, PITCH = 100, SMALL = 4 * ROWS * COLUMNS, TINY_WORDS = 3 };

static uint32_t seed_of(uint32_t version, int part)
{
    return version * PART_COUNT + (uint32_t)part;
}

static void add(struct model *model, const char *name, int part, const int64_t *strides, unsigned flags)
{
    s3ckpt_add_tensor(model->state, name,
                      &S3CKPT_TENSOR(.data = model->parts[part].data, .dtype = S3CKPT_U32, .ndim = 2,
                                     .shape = {ROWS, COLUMNS}, .strides = strides, .flags = flags));
}

static void add_vector(struct model *model, const char *name, void *data, size_t words)
{
    s3ckpt_add_tensor(
        model->state, name,
        &S3CKPT_TENSOR(.data = data, .dtype = S3CKPT_U32, .ndim = 1, .shape = {(int64_t)words}));
}

void model_new(struct model *model, int gpus, size_t large_size, int tiny_count, CUstream stream)
{
    *model = (struct model){
        .stream = stream, .last_stream = stream, .last_gpu = gpus - 1, .tiny_count = tiny_count};
    for (int part = 0; part < PART_COUNT; part++) {
        size_t size = part == PART_LARGE     ? large_size
                      : part == PART_TINY    ? (size_t)tiny_count * 4 * TINY_WORDS
                      : part == PART_COLUMNS ? 4 * ROWS * PITCH
                                             : SMALL;
        gpu_select(part == PART_LAST_GPU ? model->last_gpu : 0);
        if (part == PART_LAST_GPU && gpus > 1)
            model->last_stream = gpu_stream_new();
        model->parts[part].size = size;
        model->parts[part].data = (part == PART_HOST      ? malloc
                                   : part == PART_MANAGED ? gpu_alloc_managed
                                                          : gpu_alloc)(size);
    }
    if (s3ckpt_state_new(&model->state) != S3CKPT_OK)
        abort();
    add_vector(model, "large", model->parts[PART_LARGE].data, large_size / 4);
    for (int i = 0; i < tiny_count; i++) {
        char name[32];
        text_print(name, sizeof name, "tiny/%d", i);
        add_vector(model, name, (uint32_t *)model->parts[PART_TINY].data + i * TINY_WORDS, TINY_WORDS);
    }
    add(model, "columns", PART_COLUMNS, S3CKPT_DIMS(PITCH, 1), 0);
    add(model, "transposed", PART_TRANSPOSED, S3CKPT_DIMS(1, ROWS), 0);
    add(model, "managed", PART_MANAGED, NULL, 0);
    add(model, "last_gpu", PART_LAST_GPU, NULL, 0);
    add(model, "statistics", PART_STATISTICS, NULL, S3CKPT_CAPTURE_NOW);
    add(model, "host", PART_HOST, NULL, 0);
}

void model_free(struct model *model)
{
    s3ckpt_state_free(model->state);
    for (int part = 0; part < PART_COUNT; part++)
        (part == PART_HOST ? free : gpu_free)(model->parts[part].data);
    if (model->last_gpu > 0)
        GPU(cuStreamDestroy_v2, model->last_stream);
}

s3ckpt_status model_open(const struct model *model, s3ckpt_root **root, const char *url,
                         const s3ckpt_options *options, s3ckpt_error *error)
{
    TRY(s3ckpt_open(root, url, options, error));
    return model->last_gpu > 0 ? s3ckpt_use_stream(*root, model->last_gpu, model->last_stream, error)
                               : S3CKPT_OK;
}

static CUstream select_part(const struct model *model, int part)
{
    gpu_select(part == PART_LAST_GPU ? model->last_gpu : 0);
    return part == PART_LAST_GPU ? model->last_stream : model->stream;
}

static void fill(const struct model *model, int part, uint32_t version)
{
    gpu_fill(model->parts[part].data, model->parts[part].size, seed_of(version, part),
             select_part(model, part));
}

void model_forward(const struct model *model, uint32_t version)
{
    host_fill(model->parts[PART_HOST].data, SMALL, seed_of(version, PART_HOST));
    fill(model, PART_STATISTICS, version);
}

void model_update(const struct model *model, uint32_t version)
{
    for (int part = PART_LAST_GPU; part >= 0; part--)
        fill(model, part, version);
}

void model_set(const struct model *model, uint32_t version)
{
    model_forward(model, version);
    model_update(model, version);
}

static bool columns_are(const struct model *model, uint32_t version, uint32_t gaps)
{
    static uint32_t words[ROWS * PITCH];
    gpu_read(words, model->parts[PART_COLUMNS].data, sizeof words, select_part(model, PART_COLUMNS));
    for (uint32_t i = 0; i < ROWS * PITCH; i++)
        if (words[i] != FILL_WORD(seed_of(i % PITCH < COLUMNS ? version : gaps, PART_COLUMNS), i))
            return false;
    return true;
}

int model_first_wrong(const struct model *model, uint32_t version, uint32_t gaps)
{
    int part = 0;
    for (; part < PART_COUNT; part++) {
        const void *data = model->parts[part].data;
        size_t size = model->parts[part].size;
        uint32_t seed = seed_of(version, part);
        if (!(part == PART_COLUMNS ? columns_are(model, version, gaps)
              : part == PART_HOST  ? host_is_filled(data, size, seed)
                                   : gpu_is_filled(data, size, seed, select_part(model, part))))
            break;
    }
    gpu_select(0);
    return part;
}

static char scratch[PATH_MAX];

const char *scratch_root(void)
{
    scratch_root_remove();
    const char *base = gpu_is_real() ? getenv("S3CKPT_TEST_S3") : NULL;
    if (!base)
        base = getenv("TMPDIR");
    text_print(scratch, sizeof scratch, "%s/s3ckpt-gpu-%016llx", base ? base : "/tmp",
               (unsigned long long)random_u64());
    return scratch;
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void scratch_root_remove(void)
{
    if (scratch[0])
        nftw(scratch, remove_one, 16, FTW_DEPTH | FTW_PHYS);
    scratch[0] = '\0';
}
