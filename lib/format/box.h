/* A box is a rectangular part of a tensor. Only its first `ndim` numbers count; a 0-d box has one element. */
#ifndef FORMAT_BOX_H
#define FORMAT_BOX_H

#include "s3ckpt.h"

struct box {
    int64_t offset[S3CKPT_MAX_DIMS], extent[S3CKPT_MAX_DIMS];
};

/* A form is an entry's kind, dtype and shape. All ranks, and a restore, must agree on it. */
struct form {
    s3ckpt_kind kind;
    s3ckpt_dtype dtype;
    int ndim;
    int64_t shape[S3CKPT_MAX_DIMS];
};

/* A label is short text for a message. It is returned by value, so it needs no freeing. */
struct label {
    char text[400];
};

/* True if the fields are in range and the size is within the limit. The other functions assume this. */
bool form_valid(const struct form *form);
bool form_equal(const struct form *a, const struct form *b);
uint64_t form_bytes(const struct form *form);
struct box form_box(const struct form *form);
bool form_holds(const struct form *form, const struct box *box);
struct label form_label(const struct form *form);
struct label point_label(int ndim, const int64_t *point);

int64_t box_elements(int ndim, const struct box *box);
bool box_equal(int ndim, const struct box *a, const struct box *b);
/* Sets *common to the overlap. Returns false if the boxes share no element. */
bool box_intersect(int ndim, const struct box *a, const struct box *b, struct box *common);
/* Computes the row-major strides of a packed box, in bytes. */
void box_strides(int ndim, const struct box *box, size_t item_size, int64_t *strides);
/* Returns the bytes from the first element of `outer` to that of `inner`, in memory with these strides. */
int64_t box_distance(int ndim, const struct box *outer, const struct box *inner, const int64_t *strides);

/*
 * Cuts a flat range into boxes. The range is `count` (at least 1) elements of `box` from element `start`, in
 * row-major order. This sets *front to the largest box that begins it, and returns that box's element count.
 */
int64_t box_take(int ndim, const struct box *box, int64_t start, int64_t count, struct box *front);

#endif
