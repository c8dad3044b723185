/* Box arithmetic. Only the first `ndim` numbers of a box mean anything, and a 0-d box holds one element. */
#ifndef FORMAT_BOX_H
#define FORMAT_BOX_H

#include "s3ckpt.h"

struct box {
    int64_t offset[S3CKPT_MAX_DIMS], extent[S3CKPT_MAX_DIMS];
};

/* What ranks, and a restore, must agree on about an entry. */
struct form {
    s3ckpt_kind kind;
    s3ckpt_dtype dtype;
    int ndim;
    int64_t shape[S3CKPT_MAX_DIMS];
};

/* Short text for messages, good until the end of the expression. */
struct label {
    char text[400];
};

/* Whether its fields are in range and its size is within the limit. The rest of this file relies on that. */
bool form_valid(const struct form *form);
bool form_equal(const struct form *a, const struct form *b);
uint64_t form_bytes(const struct form *form);
struct box form_box(const struct form *form);
bool form_holds(const struct form *form, const struct box *box);
struct label form_label(const struct form *form);
struct label point_label(int ndim, const int64_t *point);

int64_t box_elements(int ndim, const struct box *box);
bool box_equal(int ndim, const struct box *a, const struct box *b);
/* False if they share no element. */
bool box_intersect(int ndim, const struct box *a, const struct box *b, struct box *common);
/* Row-major strides in bytes. */
void box_strides(int ndim, const struct box *box, size_t item_size, int64_t *strides);
/* How far the first element of `inner` lies from that of `outer`, in memory with these strides. */
int64_t box_distance(int ndim, const struct box *outer, const struct box *inner, const int64_t *strides);

/*
 * The largest box at the front of `count` (at least 1) elements of `box`, from element `start` in row-major
 * order. Returns its number of elements. At most 2 * ndim - 1 such boxes make up a range.
 */
int64_t box_take(int ndim, const struct box *box, int64_t start, int64_t count, struct box *front);

#endif
