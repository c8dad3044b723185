#include "format/box.h"

#include <inttypes.h>
#include <string.h>

#include "base/buffer.h"
#include "format/limits.h"

bool form_valid(const struct form *form)
{
    int64_t bytes = (int64_t)s3ckpt_dtype_size(form->dtype);
    if (!bytes || form->ndim < 0 || form->ndim > S3CKPT_MAX_DIMS || (unsigned)form->kind > S3CKPT_KIND_TENSOR)
        return false;
    if (form->kind != S3CKPT_KIND_TENSOR && (form->dtype != S3CKPT_U8 || form->ndim != 1))
        return false;
    /* Empty dimensions count as 1, so that no stride or partial product can overflow either. */
    for (int d = 0; d < form->ndim; d++)
        if (form->shape[d] < 0 || !checked_mul(bytes, MAX(form->shape[d], 1), &bytes))
            return false;
    return bytes <= LIMIT_ENTRY_BYTES;
}

static bool numbers_equal(int ndim, const int64_t *a, const int64_t *b)
{
    return memcmp(a, b, (size_t)ndim * sizeof *a) == 0;
}

bool form_equal(const struct form *a, const struct form *b)
{
    return a->kind == b->kind && a->dtype == b->dtype && a->ndim == b->ndim &&
           numbers_equal(a->ndim, a->shape, b->shape);
}

uint64_t form_bytes(const struct form *form)
{
    struct box whole = form_box(form);
    return (uint64_t)box_elements(form->ndim, &whole) * s3ckpt_dtype_size(form->dtype);
}

struct box form_box(const struct form *form)
{
    struct box whole = {0};
    memcpy(whole.extent, form->shape, sizeof whole.extent);
    return whole;
}

bool form_holds(const struct form *form, const struct box *box)
{
    for (int d = 0; d < form->ndim; d++)
        if (box->offset[d] < 0 || box->extent[d] < 0 || box->offset[d] > form->shape[d] ||
            box->extent[d] > form->shape[d] - box->offset[d])
            return false;
    return true;
}

struct label point_label(int ndim, const int64_t *point)
{
    struct label label = {"["};
    size_t used = 1;
    for (int d = 0; d < ndim; d++) {
        text_print(label.text + used, sizeof label.text - used, "%s%" PRId64, d ? ", " : "", point[d]);
        used += strlen(label.text + used);
    }
    label.text[used] = ']';
    return label;
}

struct label form_label(const struct form *form)
{
    static const char *const kinds[] = {"blob", "value", "file"};
    struct label label;
    if (form->kind == S3CKPT_KIND_TENSOR)
        text_print(label.text, sizeof label.text, "%s%s", s3ckpt_dtype_name(form->dtype),
                   point_label(form->ndim, form->shape).text);
    else
        text_print(label.text, sizeof label.text, "a %s of %" PRId64 " bytes", kinds[form->kind],
                   form->shape[0]);
    return label;
}

int64_t box_elements(int ndim, const struct box *box)
{
    int64_t elements = 1;
    for (int d = 0; d < ndim; d++)
        elements *= box->extent[d];
    return elements;
}

bool box_equal(int ndim, const struct box *a, const struct box *b)
{
    return numbers_equal(ndim, a->offset, b->offset) && numbers_equal(ndim, a->extent, b->extent);
}

bool box_intersect(int ndim, const struct box *a, const struct box *b, struct box *common)
{
    for (int d = 0; d < ndim; d++) {
        int64_t start = MAX(a->offset[d], b->offset[d]);
        int64_t end = MIN(a->offset[d] + a->extent[d], b->offset[d] + b->extent[d]);
        if (start >= end)
            return false;
        common->offset[d] = start;
        common->extent[d] = end - start;
    }
    return true;
}

void box_strides(int ndim, const struct box *box, size_t item_size, int64_t *strides)
{
    int64_t stride = (int64_t)item_size;
    for (int d = ndim - 1; d >= 0; d--) {
        strides[d] = stride;
        stride *= MAX(box->extent[d], 1);
    }
}

int64_t box_distance(int ndim, const struct box *outer, const struct box *inner, const int64_t *strides)
{
    int64_t distance = 0;
    for (int d = 0; d < ndim; d++)
        distance += (inner->offset[d] - outer->offset[d]) * strides[d];
    return distance;
}

int64_t box_take(int ndim, const struct box *box, int64_t start, int64_t count, struct box *front)
{
    int64_t strides[S3CKPT_MAX_DIMS];
    box_strides(ndim, box, 1, strides);
    *front = *box;
    for (int d = 0; d < ndim; d++) {
        int64_t index = start / strides[d];
        start %= strides[d];
        front->offset[d] += index;
        if (start == 0 && count >= strides[d]) {
            front->extent[d] = MIN(count / strides[d], box->extent[d] - index);
            return front->extent[d] * strides[d];
        }
        front->extent[d] = 1;
    }
    return 1;
}
