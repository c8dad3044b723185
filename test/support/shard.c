#include "test/support/shard.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/size.h"
#include "test/support/testing.h"

enum { SIDE = 11, CUBE = SIDE * SIDE * SIDE };

void shard_make(struct shard *shard, struct shard_layout layout)
{
    *shard = (struct shard){.layout = layout};
    int cells = (int)(layout.grid[0] * layout.grid[1]);
    int64_t place[2] = {layout.rank % cells / layout.grid[1], layout.rank % layout.grid[1]};
    for (int d = 0; d < 2; d++) {
        shard->offset[d] = layout.shape[d] * place[d] / layout.grid[d];
        shard->extent[d] = layout.shape[d] * (place[d] + 1) / layout.grid[d] - shard->offset[d];
    }
    shard->flat_count = (CUBE + layout.world_size - 1) / layout.world_size;
    shard->flat_start = layout.rank * shard->flat_count;
    shard->matrix = calloc((size_t)(shard->extent[0] * shard->extent[1]) + 1, sizeof(uint32_t));
    shard->cube = calloc((size_t)shard->flat_count, sizeof(uint32_t));
    shard->ballast = calloc(layout.ballast + 1, 1);
    if (!shard->matrix || !shard->cube || !shard->ballast || s3ckpt_state_new(&shard->state) != S3CKPT_OK)
        abort();

    s3ckpt_add_tensor(shard->state, "matrix",
                      &S3CKPT_TENSOR(.data = shard->matrix, .dtype = S3CKPT_U32, .ndim = 2,
                                     .shape = {layout.shape[0], layout.shape[1]}, .offset = shard->offset,
                                     .extent = shard->extent, .replica = layout.rank / cells,
                                     .replicas = MAX(layout.world_size / cells, 1)));
    s3ckpt_add_tensor(shard->state, "cube",
                      &S3CKPT_TENSOR(.data = shard->cube, .dtype = S3CKPT_U32, .ndim = 3,
                                     .shape = {SIDE, SIDE, SIDE},
                                     .flat = S3CKPT_RANGE(shard->flat_start, shard->flat_count)));
    s3ckpt_add_bytes(shard->state, "own", &shard->own, sizeof shard->own, S3CKPT_PER_RANK | S3CKPT_OPTIONAL);
    if (layout.ballast)
        s3ckpt_add_bytes(shard->state, "ballast", shard->ballast, layout.ballast, S3CKPT_PER_RANK);
}

void shard_free(struct shard *shard)
{
    s3ckpt_state_free(shard->state);
    free(shard->matrix);
    free(shard->cube);
    free(shard->ballast);
}

static void each_element(struct shard *shard, void (*visit)(void *user, uint32_t *element, uint32_t base),
                         void *user)
{
    for (int64_t row = 0; row < shard->extent[0]; row++) {
        int64_t start = (shard->offset[0] + row) * shard->layout.shape[1] + shard->offset[1];
        for (int64_t i = 0; i < shard->extent[1]; i++)
            visit(user, &shard->matrix[row * shard->extent[1] + i],
                  (uint32_t)hash_mix((uint64_t)(start + i)));
    }
    for (int64_t i = 0; i < shard->flat_count && shard->flat_start + i < CUBE; i++)
        visit(user, &shard->cube[i], (uint32_t)hash_mix(~(uint64_t)(shard->flat_start + i)));
}

static void sow(void *seed, uint32_t *element, uint32_t base)
{
    *element = base + *(uint32_t *)seed;
}

void shard_fill(struct shard *shard, uint32_t seed)
{
    each_element(shard, sow, &seed);
    shard->own = seed + (uint32_t)shard->layout.rank;
    fill_noise(shard->ballast, shard->layout.ballast, seed);
}

struct seed_set {
    uint32_t *seeds;
    size_t count;
};

static void add_seed(void *user, uint32_t *element, uint32_t base)
{
    struct seed_set *found = user;
    for (size_t i = 0; i < found->count; i++)
        if (found->seeds[i] == *element - base)
            return;
    if (found->count < SHARD_SEEDS)
        found->seeds[found->count++] = *element - base;
}

size_t shard_seeds(struct shard *shard, uint32_t seeds[SHARD_SEEDS])
{
    struct seed_set found = {seeds, 0};
    each_element(shard, add_seed, &found);
    return found.count;
}
