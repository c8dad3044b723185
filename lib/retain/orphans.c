#include "retain/orphans.h"

#include <string.h>

#include "base/table.h"
#include "store/deletion.h"

struct note_sweep {
    const struct rules *rules;
    struct table all;
    struct table active; /* These runs may still be alive. */
};

static struct key run_of(const char *note)
{
    return key_format("%.*s", S3CKPT_RUN_ID_SIZE - 1, note + strlen(NOTES_FOLDER));
}

static s3ckpt_status see_note(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct note_sweep *notes = user;
    if (!key_is_note(item->key))
        return S3CKPT_OK;
    struct key run = run_of(item->key);
    const char *own_run = notes->rules->own_run;
    if (!plan_is_idle(notes->rules, item->modified_ms) || (own_run && same_run(run.text, own_run)))
        TRY(table_add(&notes->active, run.text, error));
    return table_add(&notes->all, item->key, error);
}

s3ckpt_status orphans_sweep_notes(struct store *store, const struct rules *rules, const struct call *call)
{
    struct note_sweep notes = {.rules = rules};
    struct deletion idle = {0};
    s3ckpt_status status = store->ops->list(store, NOTES_FOLDER, false, see_note, &notes, call);
    FOR_EACH (const struct table_key, key, notes.all.keys)
        if (!status && !table_has(&notes.active, run_of(key->data).text))
            deletion_add(&idle, key->data);
    table_free(&notes.all);
    table_free(&notes.active);
    return status ? status : deletion_run(&idle, store, call);
}

static bool may_go(const struct open_upload *orphan, const struct rules *rules)
{
    /*
     * Our own writers make a save's folder again if it is deleted. Any other empty folder may be about to be
     * filled by another program.
     */
    if (orphan->key[strlen(orphan->key) - 1] == '/')
        return orphan->save[0] || plan_is_idle(rules, orphan->modified_ms);
    /*
     * A pin, mark or note is written in one request, but that may be under way now, however short the grace
     * period is.
     */
    return orphan->modified_ms > 0 && orphan->modified_ms < rules->now_ms - MARK_LIFETIME_MS;
}

s3ckpt_status orphans_sweep_uploads(struct store *store, const upload_list *orphans,
                                    const struct rules *rules, const struct call *call)
{
    FOR_EACH (const struct open_upload, orphan, *orphans)
        if (may_go(orphan, rules))
            TRY(store->ops->abort_upload(store, orphan->key, orphan->id, call));
    return S3CKPT_OK;
}
