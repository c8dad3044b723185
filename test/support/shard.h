/*
 * One rank's part of a made-up state: a box of a matrix, a flat range of a cube, and a number of its own.
 * Each element is a function of its place plus the saver's seed, so a restore shows whose data it brought.
 */
#ifndef SUPPORT_SHARD_H
#define SUPPORT_SHARD_H

#include "s3ckpt.h"

enum { SHARD_SEEDS = 8 };

struct shard_layout {
    int rank, world_size;
    int64_t shape[2];
    int64_t grid[2]; /* of the matrix's boxes; further ranks are replicas */
    size_t ballast;  /* bytes that only this rank has */
};

struct shard {
    struct shard_layout layout;
    s3ckpt_state *state;
    int64_t offset[2], extent[2], flat_start, flat_count;
    uint32_t *matrix, *cube, own;
    void *ballast;
};

/* The shard must not be moved. Its elements start as zeros, which belong to no one seed. */
void shard_make(struct shard *shard, struct shard_layout layout);
void shard_free(struct shard *shard);
void shard_fill(struct shard *shard, uint32_t seed);
/* The distinct seeds in the matrix and the cube, up to SHARD_SEEDS of them. */
size_t shard_seeds(struct shard *shard, uint32_t seeds[SHARD_SEEDS]);

#endif
