#include "base/table.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"

static uint64_t hash_of(const void *data, size_t size)
{
    return hash_mix(hash_bytes(HASH_START, data, size));
}

static size_t *find_slot(const struct table *table, const void *data, size_t size, uint64_t hash)
{
    for (size_t at = hash;; at++) {
        size_t *slot = &table->slots[at & (table->slot_count - 1)];
        if (!*slot)
            return slot;
        const struct table_key *key = &table->keys.items[*slot - 1];
        if (key->hash == hash && key->size == size && memcmp(key->data, data, size) == 0)
            return slot;
    }
}

static bool grow(struct table *table)
{
    size_t count = MAX(table->slot_count * 2, 64);
    size_t *slots = calloc(count, sizeof *slots);
    if (!slots)
        return false;
    free(table->slots);
    table->slots = slots;
    table->slot_count = count;
    for (size_t i = 0; i < table->keys.count; i++) {
        const struct table_key *key = &table->keys.items[i];
        *find_slot(table, key->data, key->size, key->hash) = i + 1;
    }
    return true;
}

bool table_intern(struct table *table, const void *data, size_t size, size_t *number)
{
    if (table->keys.count >= table->slot_count / 2 && !grow(table))
        return false;
    uint64_t hash = hash_of(data, size);
    size_t *slot = find_slot(table, data, size, hash);
    if (!*slot) {
        char *copy = malloc(size + 1);
        if (!copy || !array_push(&table->keys, (struct table_key){copy, size, hash})) {
            free(copy);
            return false;
        }
        memcpy(copy, data, size);
        copy[size] = '\0';
        *slot = table->keys.count;
    }
    *number = *slot - 1;
    return true;
}

bool table_has(const struct table *table, const void *data, size_t size)
{
    return table->keys.count && *find_slot(table, data, size, hash_of(data, size));
}

void table_free(struct table *table)
{
    for (size_t i = 0; i < table->keys.count; i++)
        free(table->keys.items[i].data);
    free(table->keys.items);
    free(table->slots);
    *table = (struct table){0};
}
