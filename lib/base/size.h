/* This file has size arithmetic that notices overflow, and arrays that grow. */
#ifndef BASE_SIZE_H
#define BASE_SIZE_H

#include <stdlib.h>

#include "s3ckpt.h"

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* These are true if the result fits the type that `out` points to. */
#define checked_add(a, b, out) (!__builtin_add_overflow(a, b, out))
#define checked_mul(a, b, out) (!__builtin_mul_overflow(a, b, out))

/* This declares an array that grows. A zeroed one is empty, and its owner frees `items`. */
#define ARRAY(type)                                                                                          \
    struct {                                                                                                 \
        type *items;                                                                                         \
        size_t count, capacity;                                                                              \
    }

/* This loops over an array with a pointer to each item. The array must not grow meanwhile. */
#define FOR_EACH(type, item, array)                                                                          \
    for (type *item = (array).items; item && item < (array).items + (array).count; item++)

/* These two are false when memory runs out, and then leave the array as it was. */
#define array_reserve(array, more)                                                                           \
    array_grow(&(array)->items, &(array)->capacity, (array)->count, more, sizeof *(array)->items)
#define array_push(array, ...)                                                                               \
    (array_reserve(array, 1) ? ((array)->items[(array)->count++] = (__VA_ARGS__), true) : false)

bool array_grow(void *items_pointer, size_t *capacity, size_t count, size_t more, size_t item_size);
/* This is calloc, but it returns NULL only if memory runs out, even for no items. */
void *allocate(size_t count, size_t item_size);
/* Frees a SCOPED array, or a SCOPED pointer from `allocate`. */
void array_free(void *array);

/* These are qsort and bsearch, but they also accept an empty array whose pointer is NULL. */
void sort_items(void *items, size_t count, size_t item_size, int (*compare)(const void *, const void *));
#define array_sort(array, compare) sort_items((array)->items, (array)->count, sizeof *(array)->items, compare)
#define array_find(array, key, compare)                                                                      \
    ((array)->count ? bsearch(key, (array)->items, (array)->count, sizeof *(array)->items, compare) : NULL)

/*
 * Copies a caller's option struct, which may be NULL or from an older header, and zeroes the fields that it
 * lacks. It refuses a struct whose struct_size is unset, or that sets a field unknown to this build.
 */
s3ckpt_status options_copy(void *to, size_t size, const void *from, const char *type, s3ckpt_error *error);

#endif
