/* Size arithmetic that notices overflow, and arrays that grow. */
#ifndef BASE_SIZE_H
#define BASE_SIZE_H

#include "s3ckpt.h"

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* True if the result fits the type that `out` points to. */
#define checked_add(a, b, out) (!__builtin_add_overflow(a, b, out))
#define checked_mul(a, b, out) (!__builtin_mul_overflow(a, b, out))

/* A growing array, empty when zeroed. Free its items. */
#define ARRAY(type)                                                                                          \
    struct {                                                                                                 \
        type *items;                                                                                         \
        size_t count, capacity;                                                                              \
    }

/* Both are false when memory runs out, and leave the array as it was. */
#define array_reserve(array, more)                                                                           \
    array_grow(&(array)->items, &(array)->capacity, (array)->count, more, sizeof *(array)->items)
#define array_push(array, ...)                                                                               \
    (array_reserve(array, 1) ? ((array)->items[(array)->count++] = (__VA_ARGS__), true) : false)

bool array_grow(void *items_pointer, size_t *capacity, size_t count, size_t more, size_t item_size);

/* qsort that also takes an empty array with no storage. */
void sort_items(void *items, size_t count, size_t item_size, int (*compare)(const void *, const void *));

/*
 * Lays a caller's size-prefixed struct, or NULL, over zeros. Refuses one without its size, and one from a
 * newer header that sets a field unknown here.
 */
s3ckpt_status options_copy(void *to, size_t size, const void *from, const char *type, s3ckpt_error *error);

#endif
