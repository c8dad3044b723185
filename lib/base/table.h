/* Numbers distinct byte strings in the order they are first seen. */
#ifndef BASE_TABLE_H
#define BASE_TABLE_H

#include "base/size.h"

struct table_key {
    char *data; /* a copy, followed by a NUL */
    size_t size;
    uint64_t hash;
};

/* Empty when zeroed. */
struct table {
    ARRAY(struct table_key) keys;
    size_t *slots; /* a key's number plus one, or 0 */
    size_t slot_count;
};

/* A new string gets the number keys.count had before. False when memory runs out. */
bool table_intern(struct table *table, const void *data, size_t size, size_t *number);
bool table_has(const struct table *table, const void *data, size_t size);
void table_free(struct table *table);

#endif
