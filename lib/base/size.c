#include "base/size.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

bool array_grow(void *items_pointer, size_t *capacity, size_t count, size_t more, size_t item_size)
{
    size_t needed, bytes;
    if (!checked_add(count, more, &needed))
        return false;
    if (needed <= *capacity)
        return true;
    size_t grown = MAX(needed, *capacity + *capacity / 2 + 4);
    if (!checked_mul(grown, item_size, &bytes) || bytes > PTRDIFF_MAX)
        return false;
    void *items;
    memcpy(&items, items_pointer, sizeof items);
    items = realloc(items, bytes);
    if (!items)
        return false;
    memcpy(items_pointer, &items, sizeof items);
    *capacity = grown;
    return true;
}

void *allocate(size_t count, size_t item_size)
{
    return calloc(MAX(count, 1), item_size);
}

void array_free(void *array)
{
    void *items;
    memcpy(&items, array, sizeof items);
    free(items);
}

void sort_items(void *items, size_t count, size_t item_size, int (*compare)(const void *, const void *))
{
    if (count > 1)
        qsort(items, count, item_size, compare);
}

s3ckpt_status options_copy(void *to, size_t size, const void *from, const char *type, s3ckpt_error *error)
{
    memset(to, 0, size);
    if (from) {
        size_t given;
        memcpy(&given, from, sizeof given);
        if (given < sizeof given || given > 4096)
            return fail(error, S3CKPT_INVALID, "the struct_size of %s is not set; use its macro", type);
        for (size_t i = size; i < given; i++)
            if (((const char *)from)[i])
                return fail(error, S3CKPT_TOO_NEW, "%s sets a field that is unknown here; upgrade s3ckpt",
                            type);
        memcpy(to, from, MIN(size, given));
    }
    memcpy(to, &size, sizeof size);
    return S3CKPT_OK;
}
