/*
 * Which writer stored which box of a tensor. Each box is coded as its difference from the one before, so a
 * regular layout repeats a few bytes and all but vanishes in the catalog's compression.
 */
#ifndef FORMAT_LAYOUT_H
#define FORMAT_LAYOUT_H

#include "format/wire.h"

struct placed {
    int64_t writer;
    struct box box;
};

/* `last` starts zeroed. */
void layout_put(struct buffer *out, int ndim, struct placed *last, const struct placed *next);

struct layout_cursor {
    struct wire in;
    struct form form;
    size_t writer_count;
    struct placed at;
};

/* A per-rank entry lists only writers, and takes NULL for the form. */
struct layout_cursor layout_begin(struct wire layout, const struct form *form, size_t writer_count);
/* Moves `at` on. False at the end, and with in.bad set at a box or writer that is out of range. */
bool layout_next(struct layout_cursor *cursor);

/* An element that is not covered exactly once. */
struct layout_fault {
    int64_t point[S3CKPT_MAX_DIMS];
    int64_t writers[2]; /* two that both hold it, or -1 for a gap */
};

bool layout_tiles(const struct layout_cursor *start, struct layout_fault *fault);

#endif
