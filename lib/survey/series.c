#include "survey/series.h"

#include <string.h>

static s3ckpt_status see_manifest(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct head *head = user;
    struct commit_id id;
    (void)error;
    if (!item->folder && key_classify(item->key + strlen(head->name) + 1, &id) == KEY_MANIFEST &&
        commit_id_compare(&id, &head->id) > 0)
        head->id = id;
    return S3CKPT_OK;
}

/* Leaves id.save empty if there is none. */
static s3ckpt_status find_manifest(struct store *store, struct head *head, const struct call *call)
{
    return store->ops->list(store, key_format("%s/manifest-", head->name).text, true, see_manifest, head,
                            call);
}

s3ckpt_status series_head(s3ckpt_root *root, const char *name, struct head *head, const struct call *call)
{
    *head = (struct head){0};
    text_print(head->name, NAME_SIZE, "%s", name);
    if (!name_to_step(root->name_template, name, &head->step))
        head->step = S3CKPT_NO_STEP;
    TRY(find_manifest(root->store, head, call));
    if (!head->id.save[0])
        return fail(call->error, S3CKPT_NOT_FOUND,
                    "there is no checkpoint %s in %s; `s3ckpt ls` shows those there are", name,
                    root->store->url);
    return S3CKPT_OK;
}

struct scan {
    s3ckpt_root *root;
    head_list *heads;
};

static s3ckpt_status see_folder(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct scan *scan = user;
    struct head head = {0};
    if (!item->folder || !text_print(head.name, NAME_SIZE, "%.*s", (int)strlen(item->key) - 1, item->key) ||
        !name_to_step(scan->root->name_template, head.name, &head.step))
        return S3CKPT_OK;
    return array_push(scan->heads, head) ? S3CKPT_OK : fail_memory(error);
}

static s3ckpt_status scan_folder(void *user, size_t index, const struct call *call)
{
    struct scan *scan = user;
    return find_manifest(scan->root->store, &scan->heads->items[index], call);
}

static int compare_heads(const void *left, const void *right)
{
    const struct head *a = left, *b = right;
    return a->id.timeline != b->id.timeline ? COMPARE(a->id.timeline, b->id.timeline)
                                            : COMPARE(a->step, b->step);
}

static s3ckpt_status list_folders(struct scan *scan, const struct call *call)
{
    struct store *store = scan->root->store;
    scan->heads->count = 0;
    return store->ops->list(store, "", true, see_folder, scan, call);
}

s3ckpt_status series_scan(s3ckpt_root *root, head_list *heads, const struct call *call)
{
    struct scan scan = {root, heads};
    /*
     * A trainer can commit and prune between the listings, so that every folder is caught without a manifest.
     * An empty series is believed only of a root without folders, or when several scans in a row find it so.
     */
    for (int attempt = 0; attempt < 3; attempt++) {
        TRY(list_folders(&scan, call));
        size_t folders = heads->count;
        TRY(workers_each(root->network, folders, scan_folder, &scan, call));
        heads->count = 0;
        for (size_t i = 0; i < folders; i++)
            if (heads->items[i].id.timeline > 0)
                heads->items[heads->count++] = heads->items[i];
        if (heads->count || !folders)
            break;
    }
    sort_items(heads->items, heads->count, sizeof *heads->items, compare_heads);
    return S3CKPT_OK;
}
