#include "store/deletion.h"

#include <stdlib.h>
#include <string.h>

s3ckpt_status store_remove_key(struct store *store, const char *key, const struct call *call)
{
    return store->ops->remove(store, &key, 1, call);
}

void deletion_add(struct deletion *deletion, const char *key)
{
    char *copy = strdup(key);
    if (!copy || !array_push(&deletion->keys, copy)) {
        free(copy);
        deletion->failed = true;
    }
}

s3ckpt_status deletion_run(struct deletion *deletion, struct store *store, const struct call *call)
{
    char **keys = deletion->keys.items;
    s3ckpt_status status = deletion->failed ? fail_memory(call->error) : S3CKPT_OK;
    if (!status && deletion->keys.count)
        status = store->ops->remove(store, (const char *const *)keys, deletion->keys.count, call);
    for (size_t i = 0; i < deletion->keys.count; i++)
        free(keys[i]);
    free(keys);
    return status;
}
