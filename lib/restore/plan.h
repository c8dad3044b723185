/*
 * A read plan says which chunks fill which of a state's boxes. Making one fetches indexes and numbers, but
 * does not change the state.
 */
#ifndef RESTORE_PLAN_H
#define RESTORE_PLAN_H

#include "restore/checkpoint.h"
#include "state/scalar.h"

struct read_target {
    const struct item *item;
    /* This is the item's view. For a number it is a view of `text`, which is read while planning. */
    struct view view;
    char text[SCALAR_TEXT_SIZE];
    union {
        int64_t whole;
        double real;
    } number;
    int device;
    int rank; /* It gets this rank's copy, or -1 if the entry has only one. */
    bool wanted;
};

/*
 * An origin is a stored box, with the target that it helps to fill. Without a target its chunks are only
 * checked.
 */
struct origin {
    const struct read_target *target;
    const char *name;
    struct box piece;
    bool sliced; /* The target takes only part of each stored row, so other ranks want the same chunks. */
};

struct read {
    uint32_t writer, origin;
    int64_t start; /* This is the number of the chunk's first element in its piece. */
    /* A chunk of zeros is not stored, so its offset only serves to tell it from others. */
    struct chunk chunk;
    /* This rank wants nothing of the chunk, but ranks with other slices do. Only a team reads it. */
    bool for_others;
};

/* It is empty when zeroed. */
struct read_plan {
    ARRAY(struct read_target) targets;
    ARRAY(struct origin) origins;
    ARRAY(struct read) reads;
    bool slices_alone; /* Some reads are sliced, and no team shares them. */
    uint64_t bytes;    /* The plan fills this many bytes. */
    uint64_t devices;  /* This has one bit for each GPU that it fills. */
};

/*
 * The plan borrows from the checkpoint and the state. S3CKPT_MISMATCH lists every entry that is missing or
 * does not fit. Free the plan whatever happens.
 */
s3ckpt_status read_plan_make(struct read_plan *plan, s3ckpt_checkpoint *checkpoint, const s3ckpt_state *state,
                             const struct call *call);
void read_plan_free(struct read_plan *plan);

#endif
