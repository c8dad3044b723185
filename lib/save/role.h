/*
 * A role says what a rank stores of a box that other ranks may hold too, and how its copy is compared with
 * theirs. Ranks do not talk before the commit, so each decides from its own item alone, and all come to the
 * same arrangement.
 */
#ifndef SAVE_ROLE_H
#define SAVE_ROLE_H

#include "format/index.h"
#include "state/state.h"

enum storing {
    STORES_NOTHING,
    STORES_PIECE,
    STORES_COPY /* The copy is recorded with the claim, and is used only if the copies turn out to differ. */
};

/* This tells how a rank gets the digest of all the bytes of its box. */
enum digesting {
    DIGESTS_NOTHING,
    DIGESTS_CHUNKS, /* It stores the whole box, and joins the checksums of the chunks. */
    DIGESTS_PROBE,  /* The box is small, so it is staged without being stored. */
    DIGESTS_SCAN    /* The box is read where it lies, in host memory. */
};

/*
 * A probe is a set of evenly spaced runs of a box's elements, in row-major order. It is staged only to be
 * compared.
 */
struct probe {
    int64_t count, length, spacing;
};

struct save_role {
    bool loose; /* See RECORD_LOOSE. */
    bool claims;
    enum terms terms;
    enum storing storing;
    enum digesting digesting;
    struct box piece;   /* The rank stores this part of its box. */
    struct probe probe; /* This selects samples, or with DIGESTS_PROBE the whole box. */
};

struct save_role role_choose(const struct item *item, bool on_device, const s3ckpt_options *options);

#endif
