/*
 * What a rank stores of a box that others may hold too, and how its copy is compared with theirs. Ranks do
 * not talk before the commit, so each decides from its own item alone, and all come to the same arrangement.
 */
#ifndef SAVE_ROLE_H
#define SAVE_ROLE_H

#include "format/index.h"
#include "state/state.h"

enum storing {
    STORES_NOTHING,
    STORES_PIECE,
    STORES_COPY /* beside its claim, where it counts only if the copies turn out to differ */
};

/* Where the digest of all the box's bytes comes from. */
enum digesting {
    DIGESTS_NOTHING,
    DIGESTS_CHUNKS, /* it stores the whole box */
    DIGESTS_PROBE,  /* the box is small, and is staged without being stored */
    DIGESTS_SCAN    /* it is read where it lies, on the host */
};

/* Evenly spaced runs of a box's elements in row-major order, which are staged only to be compared. */
struct probe {
    int64_t count, length, spacing;
};

struct role {
    bool loose; /* see RECORD_LOOSE */
    bool claims;
    enum terms terms;
    enum storing storing;
    enum digesting digesting;
    struct box piece;   /* what it stores */
    struct probe probe; /* samples, or with DIGESTS_PROBE the whole box */
};

struct role role_choose(const struct item *item, bool on_device, const s3ckpt_options *options);

#endif
