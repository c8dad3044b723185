/* A state is the caller's description of its memory, checked and reduced to boxes. */
#ifndef STATE_STATE_H
#define STATE_STATE_H

#include "base/size.h"
#include "state/view.h"

/* Replicas of up to this many bytes are small: every rank stores its copy, so they may differ. */
#define SMALL_REPLICA (64 * KIB)

/* A scalar is a C variable that is saved as a JSON number. */
enum scalar { SCALAR_NONE, SCALAR_INT, SCALAR_DOUBLE };

/* An item is one box that this rank holds. A flat range makes several items. */
struct item {
    char *name;
    struct form form; /* For a scalar, the length is not known until it is written as text. */
    struct view view;
    bool empty;
    bool flat;  /* It is one of the boxes of a flat range. */
    bool large; /* The box or flat range that was added has over SMALL_REPLICA bytes. */
    enum scalar scalar;
    int replica, replicas; /* `replicas` is 0 if the caller declared none. */
    unsigned flags;
    int from_rank;
};

struct s3ckpt_state {
    ARRAY(struct item) items;
    unsigned features;  /* s3ckpt_state_require adds to this set. */
    s3ckpt_error error; /* The first failed s3ckpt_add_* leaves its error here. */
};

/* Returns the failure that the state remembers, or S3CKPT_INVALID if the state is NULL. */
s3ckpt_status state_check(const s3ckpt_state *state, s3ckpt_error *error);
/* Finds the GPU that holds the item, or DEVICE_HOST. */
s3ckpt_status item_locate(const struct item *item, struct devices *devices, int *device, s3ckpt_error *error);

#endif
