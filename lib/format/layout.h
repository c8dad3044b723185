/*
 * A layout tells which writer stored which box of a tensor. Each box is coded as its difference from the one
 * before, so a regular layout repeats a few bytes and compresses to almost nothing.
 */
#ifndef FORMAT_LAYOUT_H
#define FORMAT_LAYOUT_H

#include "format/wire.h"

struct placed {
    int64_t writer;
    struct box box;
};

/* Appends `next`, and updates *last, which must be zeroed before the first box. */
void layout_put(struct buffer *out, int ndim, struct placed *last, const struct placed *next);

struct layout_cursor {
    struct wire in;
    struct form form;
    size_t writer_count;
    struct placed at;
};

/* The layout of a per-rank entry lists only writers. Pass NULL for its form. */
struct layout_cursor layout_begin(struct wire layout, const struct form *form, size_t writer_count);
/* Moves `at` to the next box. Returns false at the end, or at a box out of range, which also sets in.bad. */
bool layout_next(struct layout_cursor *cursor);

/* A fault is an element that is not covered exactly once. */
struct layout_fault {
    int64_t point[S3CKPT_MAX_DIMS];
    int64_t writers[2]; /* These two writers both hold the element, or they are -1 for a gap. */
};

bool layout_tiles(const struct layout_cursor *start, struct layout_fault *fault);

#endif
