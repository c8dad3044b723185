#include "retain/inventory.h"

#include <stdlib.h>
#include <string.h>

#include "base/table.h"

struct census {
    s3ckpt_root *root;
    const struct scope *scope;
    struct inventory *inventory;
    struct table names;   /* numbered as the slots are */
    s3ckpt_error refusal; /* to list uploads */
};

bool key_is_note(const char *key)
{
    size_t start = strlen(NOTES_FOLDER), digits = S3CKPT_RUN_ID_SIZE - 1;
    return strncmp(key, NOTES_FOLDER, start) == 0 && strspn(key + start, "0123456789abcdef") == digits &&
           key[start + digits] == '/';
}

/* Finds or adds the slot that the key starts with. *slot is NULL if that is out of scope, or cannot be one.
 */
static s3ckpt_status slot_of(struct census *census, const char *key, struct slot **slot, s3ckpt_error *error)
{
    const struct scope *scope = census->scope;
    slot_list *slots = &census->inventory->slots;
    struct slot fresh = {0};
    size_t length = strcspn(key, "/"), number;
    *slot = NULL;
    if (length >= NAME_SIZE)
        return S3CKPT_OK;
    memcpy(fresh.name, key, length);
    bool in_series = name_to_step(census->root->name_template, fresh.name, &fresh.step);
    if (!in_series)
        fresh.step = S3CKPT_NO_STEP;
    bool wanted =
        (in_series ? scope->series : scope->others) || (scope->name && !strcmp(scope->name, fresh.name));
    if (!wanted || name_check(fresh.name, NULL))
        return S3CKPT_OK;
    if (!table_intern(&census->names, fresh.name, length, &number) ||
        (number == slots->count && !array_push(slots, fresh)))
        return fail_memory(error);
    *slot = &slots->items[number];
    return S3CKPT_OK;
}

static s3ckpt_status add_upload(upload_list *uploads, const struct store_item *item, const char *save,
                                s3ckpt_error *error)
{
    struct open_upload upload = {.key = strdup(item->key),
                                 .id = strdup(item->upload_id),
                                 .size = item->size,
                                 .modified_ms = item->modified_ms};
    text_print(upload.save, SAVE_ID_SIZE, "%s", save);
    if (upload.key && upload.id && array_push(uploads, upload))
        return S3CKPT_OK;
    free(upload.key);
    free(upload.id);
    return fail_memory(error);
}

/* Keeps an empty folder for the sweep if s3ckpt may have made it: a step's, a save's, or one for notes. */
static s3ckpt_status see_empty_folder(struct census *census, const struct store_item *item,
                                      s3ckpt_error *error)
{
    char name[NAME_SIZE], save[SAVE_ID_SIZE] = "";
    int64_t step;
    size_t length = strcspn(item->key, "/");
    const char *rest = item->key + length + 1;
    if (!text_print(name, sizeof name, "%.*s", (int)length, item->key))
        return S3CKPT_OK;
    bool ours = key_is_note(item->key) || strcmp(item->key, NOTES_FOLDER) == 0 ||
                (!*rest && name_to_step(census->root->name_template, name, &step));
    if (save_id_starts(rest)) {
        const char *below = rest + SAVE_ID_SIZE - 1;
        ours = !strcmp(below, "/") || !strcmp(below, "/data/") || !strcmp(below, "/index/");
        text_print(save, sizeof save, "%s", rest);
        if (!save_id_is_native(save, census->root->store->url, name))
            save[0] = '\0';
    }
    return ours ? add_upload(&census->inventory->strays, item, save, error) : S3CKPT_OK;
}

static s3ckpt_status see_upload(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct census *census = user;
    if (item->folder)
        return see_empty_folder(census, item, error);
    const char *slash = strchr(item->key, '/');
    struct commit_id id;
    struct slot *slot;
    enum key_kind kind = slash ? key_classify(slash + 1, &id) : KEY_FOREIGN;
    if (kind == KEY_PIN || kind == KEY_MARK || kind == KEY_FLAG || key_is_note(item->key))
        return add_upload(&census->inventory->strays, item, "", error);
    if (kind == KEY_FOREIGN)
        return S3CKPT_OK;
    TRY(slot_of(census, item->key, &slot, error));
    return slot ? add_upload(&slot->uploads, item, id.save, error) : S3CKPT_OK;
}

static s3ckpt_status see_name(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct slot *slot;
    return item->folder ? slot_of(user, item->key, &slot, error) : S3CKPT_OK;
}

static s3ckpt_status find_uploads(struct census *census, const struct call *call)
{
    struct store *store = census->root->store;
    const struct scope *scope = census->scope;
    struct key prefix = scope->series || scope->others ? (struct key){""} : key_format("%s/", scope->name);
    s3ckpt_status status =
        store->ops->list_uploads(store, prefix.text, see_upload, census,
                                 &(struct call){call->cancel, call->traffic, &census->refusal});
    census->inventory->uploads_known = !status;
    return status && status != S3CKPT_DENIED ? error_copy(call->error, &census->refusal) : S3CKPT_OK;
}

s3ckpt_status slot_list_folder(struct store *store, struct slot *slot, struct folder *folder,
                               const struct call *call)
{
    TRY(folder_list(store, slot->name, folder, call));
    return slot_fill(slot, folder, store->url, store->ops->now_ms(store), call->error);
}

struct glance {
    size_t prefix_length;
    bool ours;
};

static s3ckpt_status see_top(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct glance *glance = user;
    const char *rest = item->key + glance->prefix_length;
    struct commit_id id;
    (void)error;
    glance->ours |= item->folder ? save_id_starts(rest) : key_classify(rest, &id) != KEY_FOREIGN;
    return S3CKPT_OK;
}

static s3ckpt_status survey_slot(void *user, size_t index, const struct call *call)
{
    struct census *census = user;
    struct store *store = census->root->store;
    struct slot *slot = &census->inventory->slots.items[index];
    /* Another name may be a data set or a tree of other runs, too large to list in full. */
    if (slot->step == S3CKPT_NO_STEP && census->scope->others && !slot->uploads.count) {
        struct glance glance = {.prefix_length = strlen(slot->name) + 1};
        s3ckpt_status status =
            store->ops->list(store, key_format("%s/", slot->name).text, true, see_top, &glance, call);
        slot->forbidden = status == S3CKPT_DENIED;
        if (status || !glance.ours)
            return slot->forbidden ? S3CKPT_OK : status;
    }
    struct folder folder = {0};
    s3ckpt_status status = slot_list_folder(store, slot, &folder, call);
    folder_free(&folder);
    return status;
}

static s3ckpt_status take(struct census *census, struct buffer *warnings, const struct call *call)
{
    struct store *store = census->root->store;
    const struct scope *scope = census->scope;
    struct slot *slot;
    /* Uploads come first, so that one that completes meanwhile is seen as an object. */
    if (scope->uploads)
        TRY(find_uploads(census, call));
    if (scope->name)
        TRY(slot_of(census, scope->name, &slot, call->error));
    if (scope->series || scope->others)
        TRY(store->ops->list(store, "", true, see_name, census, call));
    const slot_list *slots = &census->inventory->slots;
    TRY(workers_each(census->root->network, slots->count, survey_slot, census, call));
    if (scope->uploads && !census->inventory->uploads_known)
        log_warn(&census->root->log, warnings,
                 "open uploads cannot be listed, so unfinished saves are not swept: %s",
                 census->refusal.message);
    for (size_t i = 0; i < slots->count; i++)
        if (slots->items[i].forbidden && strcmp(slots->items[i].name, "lost+found") != 0)
            log_warn(&census->root->log, warnings, "%s/%s is left out, for lack of permission to list it",
                     store->url, slots->items[i].name);
    return S3CKPT_OK;
}

s3ckpt_status inventory_take(s3ckpt_root *root, const struct scope *scope, struct inventory *inventory,
                             struct buffer *warnings, const struct call *call)
{
    struct census census = {.root = root, .scope = scope, .inventory = inventory};
    inventory_free(inventory);
    s3ckpt_status status = take(&census, warnings, call);
    table_free(&census.names);
    return status;
}

void inventory_free(struct inventory *inventory)
{
    for (size_t i = 0; i < inventory->slots.count; i++)
        slot_free(&inventory->slots.items[i]);
    free(inventory->slots.items);
    uploads_free(&inventory->strays);
    *inventory = (struct inventory){0};
}
