#include "format/layout.h"

#include <string.h>

#include "base/size.h"
#include "format/tiling.h"

void layout_put(struct buffer *out, int ndim, struct placed *last, const struct placed *next)
{
    wire_put_signed(out, next->writer - last->writer);
    for (int d = 0; d < ndim; d++) {
        wire_put_signed(out, next->box.offset[d] - last->box.offset[d]);
        wire_put_signed(out, next->box.extent[d] - last->box.extent[d]);
    }
    *last = *next;
}

struct layout_cursor layout_begin(struct wire layout, const struct form *form, size_t writer_count)
{
    return (struct layout_cursor){
        .in = layout, .form = form ? *form : (struct form){0}, .writer_count = writer_count};
}

static void advance(struct wire *in, int64_t *number)
{
    int64_t difference = wire_get_signed(in);
    if (!checked_add(*number, difference, number))
        wire_refuse(in);
}

bool layout_next(struct layout_cursor *cursor)
{
    if (!wire_more(&cursor->in))
        return false;
    advance(&cursor->in, &cursor->at.writer);
    for (int d = 0; d < cursor->form.ndim; d++) {
        advance(&cursor->in, &cursor->at.box.offset[d]);
        advance(&cursor->in, &cursor->at.box.extent[d]);
    }
    if ((uint64_t)cursor->at.writer >= cursor->writer_count || !form_holds(&cursor->form, &cursor->at.box))
        wire_refuse(&cursor->in);
    return !cursor->in.bad;
}

/* True if the boxes tile the region. It also notes the writers of the first two boxes that touch it. */
static bool tiles_region(const struct layout_cursor *start, const struct box *region, int64_t writers[2])
{
    struct tiling tiling;
    size_t found = 0;
    writers[0] = writers[1] = -1;
    tiling_begin(&tiling, start->form.ndim, region);
    for (struct layout_cursor cursor = *start; layout_next(&cursor);)
        if (tiling_add(&tiling, &cursor.at.box) && found < 2)
            writers[found++] = cursor.at.writer;
    return tiling_exact(&tiling);
}

bool layout_tiles(const struct layout_cursor *start, struct layout_fault *fault)
{
    struct box region = form_box(&start->form);
    if (tiles_region(start, &region, fault->writers))
        return true;
    /* Halve the region, keeping a half that is at fault, down to one element. */
    for (int d = 0; d < start->form.ndim; d++) {
        while (region.extent[d] > 1) {
            struct box lower = region;
            lower.extent[d] /= 2;
            if (tiles_region(start, &lower, fault->writers)) {
                region.offset[d] += lower.extent[d];
                region.extent[d] -= lower.extent[d];
            } else {
                region = lower;
            }
        }
    }
    tiles_region(start, &region, fault->writers);
    memcpy(fault->point, region.offset, sizeof fault->point);
    return false;
}
