/* Which chunks fill which of a state's boxes. Making a plan fetches indexes and numbers, and writes none of
 * the state. */
#ifndef RESTORE_PLAN_H
#define RESTORE_PLAN_H

#include "restore/checkpoint.h"
#include "state/scalar.h"

struct target {
    const struct item *item;
    struct view view; /* the item's, but for a scalar, whose text is read while planning */
    char text[SCALAR_TEXT_SIZE];
    union {
        int64_t whole;
        double real;
    } number;
    int device;
    int rank; /* whose copy it gets, where ranks have their own; else -1 */
    bool wanted;
};

/* A stored box, and what it helps to fill. Without a target its chunks are only checked. */
struct origin {
    const struct target *target;
    const char *name;
    struct box piece;
};

struct read {
    uint32_t writer, origin;
    int64_t start;      /* the chunk's first element in its piece */
    struct chunk chunk; /* zeros lie nowhere, so their offset is a number that tells such chunks apart */
};

/* Empty when zeroed. */
struct read_plan {
    ARRAY(struct target) targets;
    ARRAY(struct origin) origins;
    ARRAY(struct read) reads;
    uint64_t bytes;   /* that it fills */
    uint64_t devices; /* a bit each */
};

/*
 * The plan borrows from the checkpoint and the state. S3CKPT_MISMATCH lists every entry that is missing or
 * does not fit. Free the plan whatever happens.
 */
s3ckpt_status read_plan_make(struct read_plan *plan, s3ckpt_checkpoint *checkpoint, const s3ckpt_state *state,
                             const struct call *call);
void read_plan_free(struct read_plan *plan);

#endif
