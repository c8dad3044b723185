#include "retain/summary.h"

#include <stdlib.h>
#include <string.h>

#include "base/table.h"

bool mark_is_stale(const struct folder_object *mark, int64_t now_ms)
{
    return mark->modified_ms > 0 && mark->modified_ms < now_ms - MARK_LIFETIME_MS;
}

bool same_run(const char *a, const char *b)
{
    return strncmp(a, b, S3CKPT_RUN_ID_SIZE - 1) == 0;
}

struct save *summary_head(const struct folder_summary *summary)
{
    return summary->saves.count && summary->saves.items[0].soundness != SAVE_UNFINISHED ? summary->saves.items
                                                                                        : NULL;
}

bool save_is_copy(const struct folder_summary *summary, const struct save *save)
{
    return save->manifest && strcmp(save->manifest->name, summary->name) != 0;
}

bool save_is_threatened(const struct save *save)
{
    return save->marked || save->base_marked;
}

bool save_is_dropped(const struct save *save)
{
    return save->verdict >= DROP_OLD;
}

int64_t save_committed_ms(const struct save *save)
{
    if (!save->manifest)
        return save->native ? save->manifest_ms : 0;
    /*
     * A writer's clock may have run ahead, but no commit is later than the store's date on its manifest,
     * which is to the second.
     */
    int64_t claimed = save->manifest->committed_ms;
    return save->manifest_ms > 0 && claimed > save->manifest_ms
               ? MIN(claimed - save->manifest_ms, 1000) + save->manifest_ms
               : claimed;
}

static void clear_saves(struct folder_summary *summary)
{
    FOR_EACH (struct save, save, summary->saves) {
        if (save->manifest)
            manifest_free(save->manifest);
        free(save->manifest);
        free(save->problem);
    }
    summary->saves.count = summary->holds.count = 0;
}

void summary_free(struct folder_summary *summary)
{
    clear_saves(summary);
    free(summary->saves.items);
    free(summary->holds.items);
    uploads_free(&summary->uploads);
    *summary = (struct folder_summary){0};
}

static struct save *save_of(struct folder_summary *summary, struct table *ids, const char *id)
{
    size_t number;
    if (!table_intern(ids, id, strlen(id), &number))
        return NULL;
    if (number == summary->saves.count) {
        if (!array_push(&summary->saves, (struct save){0}))
            return NULL;
        text_print(summary->saves.items[number].id.save, SAVE_ID_SIZE, "%s", id);
    }
    return &summary->saves.items[number];
}

static void add_object(struct save *save, const struct folder_object *object,
                       const struct folder_object *head, int64_t now_ms)
{
    if (object->kind == KEY_MARK) {
        *(mark_is_stale(object, now_ms) ? &save->stale_marks : &save->marked) = true;
        return;
    }
    save->changed_ms = MAX(save->changed_ms, object->modified_ms);
    if (object->kind == KEY_FLAG) {
        save->flagged = true;
        return;
    }
    save->bytes += object->size;
    if (object->kind == KEY_OBJECT) {
        save->objects++;
        save->data_bytes += folder_object_is_data(object) ? object->size : 0;
        save->fingerprint += object_fingerprint(object->key, object->size);
    } else if (save->soundness == SAVE_UNFINISHED || object == head) {
        save->soundness = SAVE_WHOLE;
        save->id = object->id;
        save->manifest_ms = object->modified_ms;
    }
}

bool summary_add_hold(struct folder_summary *summary, const struct folder_object *object)
{
    struct hold hold = {.modified_ms = object->modified_ms};
    memcpy(hold.save, object->id.save, SAVE_ID_SIZE);
    memcpy(hold.holder, key_holder(object->key), SAVE_ID_SIZE);
    return array_push(&summary->holds, hold);
}

static bool add_saves(struct folder_summary *summary, const struct folder *folder, struct table *ids,
                      int64_t now_ms)
{
    const struct folder_object *head = folder_head(folder);
    if (head && !save_of(summary, ids, head->id.save)) /* This puts the checkpoint first. */
        return false;
    FOR_EACH (const struct folder_object, object, folder->objects) {
        if (object->kind == KEY_PIN) {
            summary->pinned = true;
        } else if (object->kind == KEY_HOLD) {
            if (!summary_add_hold(summary, object))
                return false;
        } else if (object->kind == KEY_FOREIGN) {
            summary->foreign +=
                object->key[strlen(object->key) - 1] != '/'; /* Some tools write folders as keys. */
        } else {
            struct save *save = save_of(summary, ids, object->id.save);
            if (!save)
                return false;
            add_object(save, object, head, now_ms);
        }
    }
    FOR_EACH (const struct open_upload, upload, summary->uploads) {
        struct save *save = save_of(summary, ids, upload->save);
        if (!save)
            return false;
        save->uploads++;
        save->bytes += upload->size;
        save->changed_ms = MAX(save->changed_ms, upload->modified_ms);
    }
    return summary->saves.count || !summary->pinned || save_of(summary, ids, "");
}

static int compare_saves(const void *left, const void *right)
{
    const struct save *a = left, *b = right;
    int order = COMPARE(a->soundness == SAVE_UNFINISHED, b->soundness == SAVE_UNFINISHED);
    return order ? order : commit_id_compare(&b->id, &a->id);
}

s3ckpt_status summary_fill(struct folder_summary *summary, const struct folder *folder, const char *root_url,
                           int64_t now_ms, s3ckpt_error *error)
{
    SCOPED(table_free) struct table ids = {0};
    clear_saves(summary);
    summary->pinned = false;
    summary->foreign = 0;
    bool added = add_saves(summary, folder, &ids, now_ms);
    FOR_EACH (struct save, save, summary->saves)
        save->native = save->id.save[0] && save_id_is_native(save->id.save, root_url, summary->name);
    size_t heads = summary_head(summary) != NULL;
    if (summary->saves.count)
        sort_items(summary->saves.items + heads, summary->saves.count - heads, sizeof(struct save),
                   compare_saves);
    return added ? S3CKPT_OK : fail_memory(error);
}
