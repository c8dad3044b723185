/* A caller's description of its memory, checked and reduced to boxes. */
#ifndef STATE_STATE_H
#define STATE_STATE_H

#include "base/size.h"
#include "state/view.h"

/* Replicas of up to this many bytes are small: every rank stores its copy, so they may differ. */
#define SMALL_REPLICA (64 * KIB)

/* A C variable that stands for a JSON number. */
enum scalar { SCALAR_NONE, SCALAR_INT, SCALAR_DOUBLE };

/* One box that this rank holds. A flat range makes several. */
struct item {
    char *name;
    struct form form; /* a scalar's length is not known here */
    struct view view;
    bool empty;
    bool large; /* the box or flat range that was added has over SMALL_REPLICA bytes */
    enum scalar scalar;
    int replica, replicas; /* 0 replicas where none were declared */
    unsigned flags;
    int from_rank;
};

struct s3ckpt_state {
    ARRAY(struct item) items;
    unsigned features;  /* from s3ckpt_state_require */
    s3ckpt_error error; /* of the first failed add */
};

/* The state's remembered failure, or S3CKPT_INVALID for NULL. */
s3ckpt_status state_check(const s3ckpt_state *state, s3ckpt_error *error);

#endif
