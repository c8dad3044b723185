#include "retain/orphans.h"

#include <stdlib.h>
#include <string.h>

#include "base/table.h"
#include "store/deletion.h"

struct listed_note {
    char *key;
    size_t run;
};

struct note_sweep {
    const struct rules *rules;
    ARRAY(struct listed_note) all;
    struct table runs;
    ARRAY(bool) active; /* This tells for each run whether it may still be alive. */
};

static s3ckpt_status see_note(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct note_sweep *notes = user;
    if (!key_is_note(item->key))
        return S3CKPT_OK;
    const char *run = item->key + strlen(NOTES_FOLDER), *own_run = notes->rules->own_run;
    struct listed_note note = {.key = strdup(item->key)};
    if (!note.key || !table_intern(&notes->runs, run, S3CKPT_RUN_ID_SIZE - 1, &note.run) ||
        (note.run == notes->active.count && !array_push(&notes->active, false)) ||
        !array_push(&notes->all, note)) {
        free(note.key);
        return fail_memory(error);
    }
    if (!plan_is_idle(notes->rules, item->modified_ms) || (own_run && same_run(run, own_run)))
        notes->active.items[note.run] = true;
    return S3CKPT_OK;
}

s3ckpt_status orphans_sweep_notes(struct store *store, const struct rules *rules, const struct call *call)
{
    struct note_sweep notes = {.rules = rules};
    struct deletion idle = {0};
    s3ckpt_status status = store->ops->list(store, NOTES_FOLDER, false, see_note, &notes, call);
    FOR_EACH (const struct listed_note, note, notes.all) {
        if (!status && !notes.active.items[note->run])
            deletion_add(&idle, note->key);
        free(note->key);
    }
    free(notes.all.items);
    free(notes.active.items);
    table_free(&notes.runs);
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
