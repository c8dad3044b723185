#include "retain/inventory.h"

#include <stdlib.h>
#include <string.h>

#include "base/table.h"
#include "series/uploads.h"

struct inventory_scan {
    struct series *series;
    const struct scope *scope;
    struct inventory *inventory;
    struct table *names;  /* These are numbered like the folders. */
    s3ckpt_error refusal; /* The store refused to list uploads with this error. */
};

bool key_is_note(const char *key)
{
    size_t start = strlen(NOTES_FOLDER), digits = S3CKPT_RUN_ID_SIZE - 1;
    return strncmp(key, NOTES_FOLDER, start) == 0 && strspn(key + start, "0123456789abcdef") == digits &&
           key[start + digits] == '/';
}

/*
 * Finds or adds the summary of the folder that holds this key. *summary is NULL if the folder is out of
 * scope, or its name cannot be a checkpoint's.
 */
static s3ckpt_status summary_of(struct inventory_scan *scan, const char *key, struct folder_summary **summary,
                                s3ckpt_error *error)
{
    const struct scope *scope = scan->scope;
    summary_list *folders = &scan->inventory->folders;
    struct folder_summary fresh = {0};
    size_t length = strcspn(key, "/"), number;
    *summary = NULL;
    if (length >= NAME_SIZE)
        return S3CKPT_OK;
    memcpy(fresh.name, key, length);
    bool in_series = name_to_step(scan->series->name_template, fresh.name, &fresh.step);
    if (!in_series)
        fresh.step = S3CKPT_NO_STEP;
    bool wanted =
        (in_series ? scope->series : scope->others) || (scope->name && !strcmp(scope->name, fresh.name));
    if (!wanted || name_check(fresh.name, NULL))
        return S3CKPT_OK;
    if (!table_intern(scan->names, fresh.name, length, &number) ||
        (number == folders->count && !array_push(folders, fresh)))
        return fail_memory(error);
    *summary = &folders->items[number];
    return S3CKPT_OK;
}

/* Keeps an empty folder for the sweep if s3ckpt may have made it: a step's, a save's, or one for notes. */
static s3ckpt_status see_empty_folder(struct inventory_scan *scan, const struct store_item *item,
                                      s3ckpt_error *error)
{
    char name[NAME_SIZE], save[SAVE_ID_SIZE] = "";
    int64_t step;
    size_t length = strcspn(item->key, "/");
    const char *rest = item->key + length + 1;
    if (!text_print(name, sizeof name, "%.*s", (int)length, item->key))
        return S3CKPT_OK;
    bool ours = key_is_note(item->key) || strcmp(item->key, NOTES_FOLDER) == 0 ||
                (!*rest && name_to_step(scan->series->name_template, name, &step));
    if (save_id_starts(rest)) {
        const char *below = rest + SAVE_ID_SIZE - 1;
        ours = !strcmp(below, "/") || !strcmp(below, "/data/") || !strcmp(below, "/index/");
        text_print(save, sizeof save, "%s", rest);
        if (!save_id_is_native(save, scan->series->store->url, name))
            save[0] = '\0';
    }
    return ours ? uploads_add(&scan->inventory->orphans, item, save, error) : S3CKPT_OK;
}

static s3ckpt_status see_upload(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct inventory_scan *scan = user;
    if (item->folder)
        return see_empty_folder(scan, item, error);
    const char *slash = strchr(item->key, '/');
    struct commit_id id;
    struct folder_summary *summary;
    enum key_kind kind = slash ? key_classify(slash + 1, &id) : KEY_FOREIGN;
    if (kind == KEY_PIN || kind == KEY_MARK || kind == KEY_FLAG || kind == KEY_HOLD || key_is_note(item->key))
        return uploads_add(&scan->inventory->orphans, item, "", error);
    if (kind == KEY_FOREIGN)
        return S3CKPT_OK;
    TRY(summary_of(scan, item->key, &summary, error));
    return summary ? uploads_add(&summary->uploads, item, id.save, error) : S3CKPT_OK;
}

static s3ckpt_status see_name(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct folder_summary *summary;
    return item->folder ? summary_of(user, item->key, &summary, error) : S3CKPT_OK;
}

static s3ckpt_status find_uploads(struct inventory_scan *scan, const struct call *call)
{
    const struct scope *scope = scan->scope;
    struct key prefix = scope->series || scope->others ? (struct key){""} : key_format("%s/", scope->name);
    s3ckpt_status status = uploads_list(scan->series, prefix.text, see_upload, scan,
                                        &(struct call){call->cancel, call->traffic, &scan->refusal});
    scan->inventory->uploads_known = !status;
    return status && status != S3CKPT_DENIED ? error_copy(call->error, &scan->refusal) : S3CKPT_OK;
}

s3ckpt_status summary_refresh(struct store *store, struct folder_summary *summary, struct folder *folder,
                              const struct call *call)
{
    TRY(folder_list(store, summary->name, folder, call));
    return summary_fill(summary, folder, store->url, store->ops->now_ms(store), call->error);
}

struct peek {
    size_t prefix_length;
    bool ours;
};

static s3ckpt_status see_top(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct peek *peek = user;
    const char *rest = item->key + peek->prefix_length;
    struct commit_id id;
    (void)error;
    peek->ours |= item->folder ? save_id_starts(rest) : key_classify(rest, &id) != KEY_FOREIGN;
    return S3CKPT_OK;
}

static s3ckpt_status summarise_folder(void *user, size_t index, const struct call *call)
{
    struct inventory_scan *scan = user;
    struct store *store = scan->series->store;
    struct folder_summary *summary = &scan->inventory->folders.items[index];
    const struct folder *listed = scan->scope->listed;
    if (listed && strcmp(listed->name, summary->name) == 0)
        return summary_fill(summary, listed, store->url, store->ops->now_ms(store), call->error);
    /* Another name may be a data set or a tree of other runs, too large to list in full. */
    if (summary->step == S3CKPT_NO_STEP && scan->scope->others && !summary->uploads.count) {
        struct peek peek = {.prefix_length = strlen(summary->name) + 1};
        s3ckpt_status status =
            store->ops->list(store, key_format("%s/", summary->name).text, true, see_top, &peek, call);
        summary->forbidden = status == S3CKPT_DENIED;
        if (status || !peek.ours)
            return summary->forbidden ? S3CKPT_OK : status;
    }
    SCOPED(folder_free) struct folder folder = {0};
    return summary_refresh(store, summary, &folder, call);
}

s3ckpt_status inventory_take(struct series *series, const struct scope *scope, struct inventory *inventory,
                             struct buffer *warnings, const struct call *call)
{
    SCOPED(table_free) struct table names = {0};
    struct inventory_scan scan = {.series = series, .scope = scope, .inventory = inventory, .names = &names};
    inventory_free(inventory);
    struct store *store = series->store;
    struct folder_summary *summary;
    /* Uploads come first, so that one that completes meanwhile is seen as an object. */
    if (scope->uploads)
        TRY(find_uploads(&scan, call));
    if (scope->name)
        TRY(summary_of(&scan, scope->name, &summary, call->error));
    if (scope->series || scope->others)
        TRY(store->ops->list(store, "", true, see_name, &scan, call));
    const summary_list *folders = &inventory->folders;
    TRY(workers_each(series->network, folders->count, summarise_folder, &scan, call));
    if (scope->uploads && !inventory->uploads_known)
        log_warn(series->log, warnings,
                 "open uploads cannot be listed, so unfinished saves are not swept: %s",
                 scan.refusal.message);
    FOR_EACH (const struct folder_summary, folder, *folders)
        if (folder->forbidden && strcmp(folder->name, "lost+found") != 0)
            log_warn(series->log, warnings, "%s/%s is left out, for lack of permission to list it",
                     store->url, folder->name);
    return S3CKPT_OK;
}

bool inventory_is_empty(const struct inventory *inventory)
{
    FOR_EACH (const struct folder_summary, summary, inventory->folders)
        if (summary->saves.count)
            return false;
    return true;
}

void inventory_free(struct inventory *inventory)
{
    for (size_t i = 0; i < inventory->folders.count; i++)
        summary_free(&inventory->folders.items[i]);
    free(inventory->folders.items);
    uploads_free(&inventory->orphans);
    *inventory = (struct inventory){0};
}
