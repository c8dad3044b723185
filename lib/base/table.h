/* A table numbers distinct byte strings in the order in which it first sees them. */
#ifndef BASE_TABLE_H
#define BASE_TABLE_H

#include "base/error.h"
#include "base/size.h"

struct table_key {
    char *data; /* The table owns this copy, which is followed by a NUL. */
    size_t size;
    uint64_t hash;
};

/* A zeroed table is empty. */
struct table {
    ARRAY(struct table_key) keys;
    size_t *buckets; /* Each bucket holds a key's number plus one, or 0 if it is free. */
    size_t bucket_count;
};

/* Gives the string's number, which for a new string is the next one. Returns false if memory runs out. */
bool table_intern(struct table *table, const void *data, size_t size, size_t *number);
/* These use a table as a set of C strings. */
s3ckpt_status table_add(struct table *table, const char *text, s3ckpt_error *error);
bool table_has(const struct table *table, const char *text);
void table_free(struct table *table);

#endif
