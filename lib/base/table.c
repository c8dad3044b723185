#include "base/table.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"

static uint64_t hash_of(const void *data, size_t size)
{
    return hash_mix(hash_bytes(HASH_START, data, size));
}

static size_t *find_bucket(const struct table *table, const void *data, size_t size, uint64_t hash)
{
    for (size_t at = hash;; at++) {
        size_t *bucket = &table->buckets[at & (table->bucket_count - 1)];
        if (!*bucket)
            return bucket;
        const struct table_key *key = &table->keys.items[*bucket - 1];
        if (key->hash == hash && key->size == size && memcmp(key->data, data, size) == 0)
            return bucket;
    }
}

static bool grow(struct table *table)
{
    size_t count = MAX(table->bucket_count * 2, 64);
    size_t *buckets = calloc(count, sizeof *buckets);
    if (!buckets)
        return false;
    free(table->buckets);
    table->buckets = buckets;
    table->bucket_count = count;
    for (size_t i = 0; i < table->keys.count; i++) {
        const struct table_key *key = &table->keys.items[i];
        *find_bucket(table, key->data, key->size, key->hash) = i + 1;
    }
    return true;
}

bool table_intern(struct table *table, const void *data, size_t size, size_t *number)
{
    if (table->keys.count >= table->bucket_count / 2 && !grow(table))
        return false;
    uint64_t hash = hash_of(data, size);
    size_t *bucket = find_bucket(table, data, size, hash);
    if (!*bucket) {
        char *copy = malloc(size + 1);
        if (!copy || !array_push(&table->keys, (struct table_key){copy, size, hash})) {
            free(copy);
            return false;
        }
        memcpy(copy, data, size);
        copy[size] = '\0';
        *bucket = table->keys.count;
    }
    *number = *bucket - 1;
    return true;
}

s3ckpt_status table_add(struct table *table, const char *text, s3ckpt_error *error)
{
    return table_intern(table, text, strlen(text), &(size_t){0}) ? S3CKPT_OK : fail_memory(error);
}

bool table_has(const struct table *table, const char *text)
{
    return table->keys.count && *find_bucket(table, text, strlen(text), hash_of(text, strlen(text)));
}

void table_free(struct table *table)
{
    for (size_t i = 0; i < table->keys.count; i++)
        free(table->keys.items[i].data);
    free(table->keys.items);
    free(table->buckets);
    *table = (struct table){0};
}
