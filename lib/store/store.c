#include "store/store.h"

#include <errno.h>
#include <string.h>
#include <strings.h>

#include "codec/crc32c.h"
#include "store/dir.h"
#include "store/s3_store.h"

#define DISTANT_SECONDS 0.005

s3ckpt_status store_open(struct store **store, const char *url, const s3ckpt_s3_options *options,
                         struct log *log, s3ckpt_error *error)
{
    *store = NULL;
    if (!url || !*url)
        return fail(error, S3CKPT_INVALID, "the root is empty; give s3://bucket/prefix or a directory");
    TRY(location_check(url, error));
    return strncasecmp(url, "s3://", 5) == 0 ? s3_store_open(store, url + 5, options, log, error)
                                             : dir_store_open(store, url, error);
}

/* S3 takes 3,500 writes a second under one prefix. The coordinator needs extra ones to commit and prune. */
double store_write_share(int world_size, bool coordinator)
{
    return 3000.0 / world_size + (coordinator ? 400 : 0);
}

bool store_is_distant(struct store *store)
{
    return store->ops->latency_seconds && store->ops->latency_seconds(store) > DISTANT_SECONDS;
}

void store_check_clock(struct store *store)
{
    if (store->ops->check_clock)
        store->ops->check_clock(store);
}

bool store_is_full(const s3ckpt_error *error)
{
    return error->status == S3CKPT_IO_ERROR &&
           (error->system_error == ENOSPC || error->system_error == EDQUOT);
}

s3ckpt_status store_append(void *buffer, const void *data, size_t size, s3ckpt_error *error)
{
    buffer_append(buffer, data, size);
    return ((struct buffer *)buffer)->failed ? fail_memory(error) : S3CKPT_OK;
}

s3ckpt_status store_put_bytes(struct store *store, const char *key, const void *data, size_t size,
                              const struct call *call)
{
    struct iovec span = {(void *)data, size};
    struct store_body body = {.spans = &span, .span_count = 1, .size = size, .crc32c = crc32c(0, data, size)};
    return store->ops->put(store, key, &body, call);
}

bool store_is_remote(const struct store *store)
{
    return store->ops->describe != NULL;
}

void store_forget(struct store *store)
{
    if (store->ops->forget)
        store->ops->forget(store);
}

bool store_shares_server(struct store *store, struct store *other)
{
    return store->ops == other->ops && store->ops->shares_server && store->ops->shares_server(store, other);
}
