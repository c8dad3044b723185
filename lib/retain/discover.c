/* This file finds the roots under a prefix, and the series in a root. */
#include <string.h>

#include "base/table.h"
#include "retain/inventory.h"
#include "root.h"
#include "series/records.h"
#include "series/scan.h"
#include "series/uploads.h"

enum { MOST_PROBES = 64 };

static s3ckpt_status remember(struct table *found, const char *text, size_t length, s3ckpt_error *error)
{
    return table_intern(found, text, length, &(size_t){0}) ? S3CKPT_OK : fail_memory(error);
}

/* Once its keys are sorted, a table can no longer be searched or added to. */
static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const struct table_key *)a)->data, ((const struct table_key *)b)->data);
}

static s3ckpt_status see_any_key(void *user, const struct store_item *item, s3ckpt_error *error)
{
    const char *slash;
    for (const char *name = item->key; (slash = strchr(name, '/')); name = slash + 1) {
        struct commit_id id;
        enum key_kind kind = key_classify(slash + 1, &id);
        if (key_is_note(name) || (kind != KEY_FOREIGN && kind != KEY_PIN))
            return remember(user, item->key, name == item->key ? 0 : (size_t)(name - item->key) - 1, error);
        /* A key with an empty, "." or ".." component cannot be reached by any URL. */
        if (slash - name <= 2 && name + strspn(name, ".") == slash)
            break;
    }
    return S3CKPT_OK;
}

s3ckpt_status s3ckpt_find_roots(s3ckpt_root *root, void (*visit)(void *user, const char *url), void *user,
                                s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call = {.cancel = &cancel, .error = error};
    TRY(root_enter(root, &cancel, error));
    struct series *series = &root->series;
    if (!visit)
        return fail(error, S3CKPT_INVALID, "s3ckpt_find_roots needs a function to call");
    struct store *store = series->store;
    SCOPED(table_free) struct table found = {0};
    SCOPED(buffer_free) struct buffer url = {0};
    TRY(store->ops->list(store, "", false, see_any_key, &found, &call));
    s3ckpt_error detail;
    s3ckpt_status status =
        uploads_list(series, "", see_any_key, &found, &(struct call){&cancel, NULL, &detail});
    if (status && status != S3CKPT_DENIED)
        return error_copy(error, &detail);
    array_sort(&found.keys, compare_keys);
    FOR_EACH (const struct table_key, key, found.keys) {
        buffer_truncate(&url, 0);
        buffer_print(&url, "%s%s%s", store->url, key->size ? "/" : "", key->data);
        /* A final slash protects a name that ends in a space. */
        if (!url.failed && location_check(url.data, NULL))
            buffer_print(&url, "/");
        if (url.failed)
            return fail_memory(error);
        visit(user, url.data);
    }
    return S3CKPT_OK;
}

struct series_probe {
    const char *name;
    char name_template[NAME_SIZE]; /* This stays empty if the folder belongs to no series. */
};

struct series_search {
    struct series *series;
    struct table names, templates;
    struct series_probe probes[MOST_PROBES];
};

static s3ckpt_status see_numbered(void *user, const struct store_item *item, s3ckpt_error *error)
{
    size_t length = strcspn(item->key, "/");
    if (!item->folder || length >= NAME_SIZE || item->key[0] == '.' || !strpbrk(item->key, "0123456789"))
        return S3CKPT_OK;
    return remember(user, item->key, length, error);
}

static s3ckpt_status probe_folder(void *user, size_t index, const struct call *call)
{
    struct series_search *search = user;
    struct series_probe *probe = &search->probes[index];
    struct head head;
    struct manifest manifest = {0};
    s3ckpt_status status = series_head(search->series, probe->name, &head, call);
    if (!status && head.id.timeline)
        status = manifest_load(search->series->store, probe->name, &head.id, &manifest, call);
    bool unreadable = status == S3CKPT_DAMAGED || status == S3CKPT_TOO_NEW;
    if (unreadable && head.step != S3CKPT_NO_STEP)
        text_print(probe->name_template, NAME_SIZE, "%s", search->series->name_template);
    else if (!status && strcmp(manifest.name, probe->name) == 0 &&
             !template_check(manifest.name_template, NULL))
        text_print(probe->name_template, NAME_SIZE, "%s", manifest.name_template);
    manifest_free(&manifest);
    return unreadable || status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
}

static bool is_explained(const struct series_search *search, const char *name)
{
    int64_t step;
    for (size_t i = 0; i < search->templates.keys.count; i++)
        if (name_to_step(search->templates.keys.items[i].data, name, &step))
            return true;
    return false;
}

/* One manifest usually gives a template that matches every name. If it does not, more are read at a time. */
static s3ckpt_status search_series(struct series_search *search, const struct call *call)
{
    struct store *store = search->series->store;
    TRY(store->ops->list(store, "", true, see_numbered, &search->names, call));
    for (size_t next = 0, batch = 1; next < search->names.keys.count;
         batch = MIN(2 * batch, (size_t)MOST_PROBES)) {
        size_t count = 0;
        for (; next < search->names.keys.count && count < batch; next++)
            if (!is_explained(search, search->names.keys.items[next].data))
                search->probes[count++] = (struct series_probe){.name = search->names.keys.items[next].data};
        TRY(workers_each(search->series->network, count, probe_folder, search, call));
        for (size_t i = 0; i < count; i++)
            if (search->probes[i].name_template[0])
                TRY(table_add(&search->templates, search->probes[i].name_template, call->error));
    }
    return S3CKPT_OK;
}

s3ckpt_status s3ckpt_find_series(s3ckpt_root *root, void (*visit)(void *user, const char *name_template),
                                 void *user, s3ckpt_error *error)
{
    struct cancel cancel;
    TRY(root_enter(root, &cancel, error));
    struct series *series = &root->series;
    if (!visit)
        return fail(error, S3CKPT_INVALID, "s3ckpt_find_series needs a function to call");
    struct series_search search = {.series = series};
    s3ckpt_status status = search_series(&search, &(struct call){.cancel = &cancel, .error = error});
    array_sort(&search.templates.keys, compare_keys);
    for (size_t i = 0; i < search.templates.keys.count && !status; i++)
        visit(user, search.templates.keys.items[i].data);
    table_free(&search.names);
    table_free(&search.templates);
    return status;
}
