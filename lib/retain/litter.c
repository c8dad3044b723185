#include "retain/litter.h"

#include <stdlib.h>
#include <string.h>

#include "base/table.h"

struct note {
    char *key;
    size_t run;
};

struct notes {
    const struct rules *rules;
    ARRAY(struct note) all;
    struct table runs;
    ARRAY(bool) lively; /* by run */
};

static s3ckpt_status see_note(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct notes *notes = user;
    if (!key_is_note(item->key))
        return S3CKPT_OK;
    const char *run = item->key + strlen(NOTES_FOLDER), *own_run = notes->rules->own_run;
    struct note note = {.key = strdup(item->key)};
    if (!note.key || !table_intern(&notes->runs, run, S3CKPT_RUN_ID_SIZE - 1, &note.run) ||
        (note.run == notes->lively.count && !array_push(&notes->lively, false)) ||
        !array_push(&notes->all, note)) {
        free(note.key);
        return fail_memory(error);
    }
    if (!plan_is_idle(notes->rules, item->modified_ms) || (own_run && same_run(run, own_run)))
        notes->lively.items[note.run] = true;
    return S3CKPT_OK;
}

static s3ckpt_status sweep_notes(struct store *store, const struct rules *rules, const struct call *call)
{
    struct notes notes = {.rules = rules};
    ARRAY(const char *) keys = {0};
    s3ckpt_status status = store->ops->list(store, NOTES_FOLDER, false, see_note, &notes, call);
    for (size_t i = 0; i < notes.all.count && !status; i++)
        if (!notes.lively.items[notes.all.items[i].run] && !array_push(&keys, notes.all.items[i].key))
            status = fail_memory(call->error);
    if (!status && keys.count)
        status = store->ops->remove(store, keys.items, keys.count, call);
    free(keys.items);
    for (size_t i = 0; i < notes.all.count; i++)
        free(notes.all.items[i].key);
    free(notes.all.items);
    free(notes.lively.items);
    table_free(&notes.runs);
    return status;
}

static bool may_go(const struct open_upload *stray, const struct rules *rules)
{
    /* Our own writers make a folder again if it goes. Any other may be about to be filled by another program.
     */
    if (stray->key[strlen(stray->key) - 1] == '/')
        return stray->save[0] || plan_is_idle(rules, stray->modified_ms);
    /* These are written in one request, but however short the grace period, that may be under way now. */
    return stray->modified_ms > 0 && stray->modified_ms < rules->now_ms - MARK_LIFETIME_MS;
}

s3ckpt_status litter_sweep_strays(struct store *store, const upload_list *strays, const struct rules *rules,
                                  const struct call *call)
{
    for (size_t i = 0; i < strays->count; i++)
        if (may_go(&strays->items[i], rules))
            TRY(store->ops->abort_upload(store, strays->items[i].key, strays->items[i].id, call));
    return S3CKPT_OK;
}

s3ckpt_status litter_sweep(struct store *store, const upload_list *strays, const struct rules *rules,
                           const struct call *call)
{
    TRY(litter_sweep_strays(store, strays, rules, call));
    return sweep_notes(store, rules, call);
}
