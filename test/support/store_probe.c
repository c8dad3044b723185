#include "test/support/store_probe.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/size.h"
#include "codec/crc32c.h"

typedef ARRAY(char *) key_array;

static struct probe *probe_new(void **state)
{
    struct probe *probe = *state = calloc(1, sizeof *probe);
    assert_non_null(probe);
    probe->call = (struct call){.cancel = &probe->cancel, .error = &probe->error};
    return probe;
}

int probe_open_directory(void **state)
{
    struct probe *probe = probe_new(state);
    probe->folder = temp_folder_new();
    buffer_print(&probe->text, "%s/root", probe->folder);
    return store_open(&probe->store, probe->text.data, NULL, NULL, &probe->error) != S3CKPT_OK;
}

int probe_open_s3(void **state)
{
    struct probe *probe = probe_new(state);
    const char *bucket = getenv("S3CKPT_TEST_S3");
    if (!bucket)
        return 0;
    buffer_print(&probe->text, "%s/store-%llx", bucket, (unsigned long long)random_u64());
    /* Some refusals look transient: a wrong checksum, and moto's 500 for an upload that has gone. */
    return store_open(&probe->store, probe->text.data, &S3CKPT_S3_OPTIONS(.retry_seconds = 1), NULL,
                      &probe->error) != S3CKPT_OK;
}

int probe_close(void **state)
{
    struct probe *probe = *state;
    if (probe->store)
        probe->store->ops->close(probe->store);
    if (probe->folder)
        temp_folder_free(probe->folder);
    buffer_free(&probe->text);
    free(probe);
    return 0;
}

s3ckpt_status probe_put(struct probe *probe, const char *key, const char *text)
{
    return store_put_bytes(probe->store, key, text, strlen(text), &probe->call);
}

s3ckpt_status probe_load(struct probe *probe, const char *key)
{
    return probe->store->ops->load(probe->store, key, 64 * MIB, &probe->text, &probe->call);
}

s3ckpt_status probe_remove(struct probe *probe, const char *key)
{
    return probe->store->ops->remove(probe->store, &key, 1, &probe->call);
}

s3ckpt_status probe_part(struct probe *probe, struct store_upload *upload, uint32_t number, const void *data,
                         size_t size)
{
    struct iovec span = {(void *)data, size};
    struct store_body body = {&span, 1, size, crc32c(0, data, size), true};
    s3ckpt_error error;
    s3ckpt_status status =
        probe->store->ops->upload_part(upload, number, &body, &(struct call){.error = &error});
    return status == S3CKPT_OK ? status : error_copy(&probe->error, &error);
}

static s3ckpt_status collect(void *user, const struct store_item *item, s3ckpt_error *error)
{
    key_array *keys = user;
    assert_int_equal(item->folder, item->key[strlen(item->key) - 1] == '/');
    return array_push(keys, strdup(item->key)) ? S3CKPT_OK : fail_memory(error);
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

const char *probe_list(struct probe *probe, const char *prefix, enum probe_listing kind)
{
    struct store *store = probe->store;
    key_array keys = {0};
    assert_status(kind == PROBE_UPLOADS
                      ? store->ops->list_uploads(store, prefix, collect, &keys, &probe->call)
                      : store->ops->list(store, prefix, kind == PROBE_SHALLOW, collect, &keys, &probe->call),
                  S3CKPT_OK, &probe->error);
    sort_items(keys.items, keys.count, sizeof *keys.items, compare_keys);
    buffer_truncate(&probe->text, 0);
    for (size_t i = 0; i < keys.count; i++) {
        buffer_print(&probe->text, "%s|", keys.items[i]);
        free(keys.items[i]);
    }
    free(keys.items);
    return buffer_text(&probe->text);
}
