#include "retain/dependents.h"

#include <string.h>

struct registered_save {
    char id[SAVE_ID_SIZE];
    struct standing standing;
    struct folder_summary *summary; /* Its name never changes, but refreshing it frees `save`. */
    struct save *save;
};

static int compare_registered(const void *left, const void *right)
{
    const struct registered_save *a = left, *b = right;
    int order = strcmp(a->id, b->id);
    return order ? order : strcmp(a->summary->name, b->summary->name);
}

s3ckpt_status register_make(struct save_register *known, const summary_list *folders, s3ckpt_error *error)
{
    FOR_EACH (struct folder_summary, summary, *folders) {
        FOR_EACH (struct save, save, summary->saves) {
            struct registered_save entry = {.standing = {save->data_bytes, save->soundness != SAVE_UNFINISHED,
                                                         save->flagged, save->marked},
                                            .summary = summary,
                                            .save = save};
            memcpy(entry.id, save->id.save, SAVE_ID_SIZE);
            if (!array_push(&known->saves, entry))
                return fail_memory(error);
        }
    }
    array_sort(&known->saves, compare_registered);
    return S3CKPT_OK;
}

void register_free(struct save_register *known)
{
    free(known->saves.items);
}

struct sought {
    const char *name, *id;
};

static int compare_sought(const void *left, const void *right)
{
    const struct sought *a = left;
    const struct registered_save *b = right;
    int order = strcmp(a->id, b->id);
    return order ? order : strcmp(a->name, b->summary->name);
}

static const struct registered_save *find(const struct save_register *known, const char *name, const char *id)
{
    struct sought sought = {name, id};
    return array_find(&known->saves, &sought, compare_sought);
}

struct standing register_standing(const struct save_register *known, const struct need *need)
{
    const struct registered_save *found = find(known, need->name, need->save);
    return found ? found->standing : (struct standing){0};
}

bool register_has_examined(const struct save_register *known, const char *name, const char *save)
{
    const struct registered_save *found = find(known, name, save);
    return found && found->standing.committed && found->summary->examined;
}

static void name_dependent(const struct save_register *known, const struct folder_summary *summary,
                           const struct manifest *manifest)
{
    FOR_EACH (const struct need, need, manifest->needs) {
        const struct registered_save *base = find(known, need->name, need->save);
        if (base && (!base->save->needed_by[0] || base->save->verdict != KEEP_NEEDED))
            memcpy(base->save->needed_by, summary->name, NAME_SIZE);
    }
}

static int by_step(const void *left, const void *right)
{
    const struct folder_summary *a = ((const struct registered_save *)left)->summary;
    const struct folder_summary *b = ((const struct registered_save *)right)->summary;
    return a->step != b->step ? COMPARE(a->step, b->step) : strcmp(a->name, b->name);
}

s3ckpt_status dependents_name(summary_list *folders, s3ckpt_error *error)
{
    SCOPED(register_free) struct save_register known = {0};
    SCOPED(register_free) struct save_register in_order = {0};
    TRY(register_make(&known, folders, error));
    TRY(register_make(&in_order, folders, error));
    array_sort(&in_order.saves, by_step); /* The highest dependent is the one to name. */
    FOR_EACH (const struct registered_save, dependent, in_order.saves)
        if (dependent->save->manifest)
            name_dependent(&known, dependent->summary, dependent->save->manifest);
    return S3CKPT_OK;
}

static const struct save *find_holder(const summary_list *folders, const char *id)
{
    FOR_EACH (const struct folder_summary, summary, *folders)
        FOR_EACH (const struct save, save, summary->saves)
            if (save->native && strcmp(save->id.save, id) == 0)
                return save;
    return NULL;
}

/* Once a holder has a manifest, that tells what it needs. One that is not seen may have stored nothing yet.
 */
static bool has_expired(const struct hold *hold, const summary_list *folders, const struct rules *rules,
                        const char *own_latest)
{
    const struct save *holder = find_holder(folders, hold->holder);
    if (holder && (holder->soundness != SAVE_UNFINISHED || save_is_dropped(holder)))
        return true;
    if (rules->abandoned && strcmp(hold->holder, rules->abandoned) == 0)
        return true;
    return !plan_is_own_and_alive(rules, hold->holder, own_latest) &&
           plan_is_idle(rules, MAX(hold->modified_ms, holder ? holder->changed_ms : 0));
}

void dependents_judge_holds(struct folder_summary *summary, const summary_list *folders,
                            const struct rules *rules, const char *own_latest)
{
    FOR_EACH (struct hold, hold, summary->holds)
        hold->expired = has_expired(hold, folders, rules, own_latest);
}

static bool is_going(const struct folder_summary *summary, const struct save *save)
{
    return save_is_dropped(save) && !summary->waiting;
}

/* A base may have lost its manifest, to damage or to a deleter that was killed. */
bool dependents_matter(const struct folder_summary *summary)
{
    FOR_EACH (const struct save, save, summary->saves)
        if (save_is_dropped(save) && save->verdict != DROP_ABANDONED && save->data_bytes &&
            (!save->manifest || manifest_is_incremental(save->manifest)))
            return true;
    return false;
}

/* The committed saves of a folder go or stay together, so that a replaced one never comes back. */
static bool spare(struct folder_summary *summary, struct save *save, enum verdict verdict,
                  const char *dependent)
{
    if (!is_going(summary, save) || save->erased)
        return false;
    const struct save *head = summary_head(summary);
    bool all = save->soundness != SAVE_UNFINISHED && save_is_dropped(head);
    FOR_EACH (struct save, other, summary->saves) {
        if (other == save || (all && other->soundness != SAVE_UNFINISHED && save_is_dropped(other))) {
            other->verdict = verdict;
            text_print(other->needed_by, NAME_SIZE, "%s", dependent);
        }
    }
    return true;
}

/* A manifest that cannot be read may need any incremental save of a lower step. */
static bool spare_all_below(const struct save_register *known, const struct folder_summary *dependent)
{
    bool spared = false;
    FOR_EACH (const struct registered_save, base, known->saves) {
        const struct manifest *manifest = base->save->manifest;
        int64_t step;
        if (manifest && manifest_is_incremental(manifest) &&
            name_to_step(manifest->name_template, dependent->name, &step) && manifest->step < step)
            spared |= spare(base->summary, base->save, KEEP_NEEDED, dependent->name);
    }
    return spared;
}

static bool spare_bases(const struct save_register *known, const struct folder_summary *summary,
                        const struct save *save)
{
    if (!save->manifest)
        return summary->examined && save->id.timeline && spare_all_below(known, summary);
    bool spared = false;
    FOR_EACH (const struct need, need, save->manifest->needs) {
        const struct registered_save *base = find(known, need->name, need->save);
        spared |= base && spare(base->summary, base->save, KEEP_NEEDED, summary->name);
    }
    return spared;
}

static void spare_held(const struct save_register *known, const summary_list *folders)
{
    FOR_EACH (const struct folder_summary, summary, *folders) {
        FOR_EACH (const struct hold, hold, summary->holds) {
            const struct registered_save *base =
                hold->expired ? NULL : find(known, summary->name, hold->save);
            if (base)
                spare(base->summary, base->save, KEEP_HELD, "");
        }
    }
}

static void spare_for_newcomers(const struct save_register *known, const summary_list *later)
{
    FOR_EACH (const struct folder_summary, summary, *later) {
        FOR_EACH (const struct save, save, summary->saves) {
            if (save->soundness != SAVE_UNFINISHED &&
                !register_has_examined(known, summary->name, save->id.save))
                spare_bases(known, summary, save);
        }
    }
}

s3ckpt_status dependents_protect(summary_list *folders, const summary_list *later, s3ckpt_error *error)
{
    SCOPED(register_free) struct save_register known = {0};
    TRY(register_make(&known, folders, error));
    spare_held(&known, folders);
    if (later)
        spare_for_newcomers(&known, later);
    for (bool spared = true; spared;) {
        spared = false;
        FOR_EACH (const struct registered_save, each, known.saves)
            if (each->standing.committed && each->save->verdict != VANISHED &&
                !is_going(each->summary, each->save))
                spared |= spare_bases(&known, each->summary, each->save);
    }
    return S3CKPT_OK;
}
