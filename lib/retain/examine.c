#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "format/limits.h"
#include "retain/dependents.h"
#include "retain/erase.h"
#include "retain/inventory.h"
#include "series/damage.h"
#include "series/records.h"

enum { LOOKS = 3 };

struct examiner {
    struct series *series;
    struct store *store;
    const struct examination *examination;
    struct folder_summary **folders;
    const struct save_register *known;
};

/* Parses `text` if it is given, and otherwise fetches the manifest. */
static s3ckpt_status read_manifest(struct store *store, const struct folder_summary *summary,
                                   struct save *save, const struct buffer *text, const struct call *call)
{
    struct manifest *manifest = calloc(1, sizeof *manifest);
    if (!manifest)
        return fail_memory(call->error);
    s3ckpt_status status = text ? manifest_parse(text->data, text->size, manifest, call->error)
                                : manifest_load(store, summary->name, &save->id, manifest, call);
    if (status) {
        manifest_free(manifest);
        free(manifest);
    } else {
        save->manifest = manifest;
    }
    return status;
}

static s3ckpt_status read_score(struct save *save, const char *metric, s3ckpt_error *error)
{
    json_error_t detail;
    json_auto_t *metadata =
        json_loads(save->manifest->metadata, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &detail);
    /*
     * The metadata has been parsed before, so only memory can be short. Going on without the score could cost
     * the best checkpoint.
     */
    if (!metadata)
        return fail_memory(error);
    const json_t *value = json_object_get(metadata, metric);
    save->has_score = json_is_number(value);
    save->score = json_number_value(value);
    return S3CKPT_OK;
}

s3ckpt_status inventory_score(struct inventory *inventory, const char *metric, s3ckpt_error *error)
{
    FOR_EACH (const struct folder_summary, summary, inventory->folders) {
        struct save *head = summary_head(summary);
        if (head && head->manifest)
            TRY(read_score(head, metric, error));
    }
    return S3CKPT_OK;
}

static s3ckpt_status add_fingerprint(void *user, const char *key, uint64_t size, s3ckpt_error *error)
{
    (void)error;
    *(uint64_t *)user += object_fingerprint(key, size);
    return S3CKPT_OK;
}

/*
 * Checks that the objects match the catalog. Listings are not kept, since a root may hold millions of
 * objects. So the first check, with no `folder`, compares fingerprints, and only a checkpoint that fails it
 * is listed again and checked key by key.
 */
static s3ckpt_status check_objects(struct store *store, const struct folder_summary *summary,
                                   const struct save *save, const struct folder *folder,
                                   const struct call *call)
{
    const struct manifest *manifest = save->manifest;
    if (folder)
        TRY(folder_expect((void *)folder,
                          key_catalog(summary->name, save->id.save, manifest->catalog_nonce).text,
                          manifest->catalog.size, call->error));
    SCOPED(catalog_free) struct catalog catalog = {0};
    uint64_t expected = 0;
    TRY(catalog_load(store, summary->name, manifest, &catalog, call));
    if (folder)
        return folder_check(folder, manifest, &catalog, call->error);
    TRY(catalog_objects(&catalog, manifest, summary->name, add_fingerprint, &expected, NULL));
    return expected == save->fingerprint ? S3CKPT_OK : S3CKPT_DAMAGED;
}

/* The first check goes by the inventory, and a later one lists the folders of the needs again. */
static s3ckpt_status check_needs(const struct examiner *examiner, struct save *save, bool again,
                                 const struct call *call)
{
    const need_list *needs = &save->manifest->needs;
    struct standing standings[LIMIT_BASES];
    if (again && needs->count)
        TRY(needs_list(examiner->series, needs->items, needs->count,
                       examiner->store->ops->now_ms(examiner->store) - MARK_LIFETIME_MS, standings, call));
    for (size_t i = 0; i < needs->count; i++) {
        if (!again)
            standings[i] = register_standing(examiner->known, &needs->items[i]);
        TRY(need_check(examiner->series, &needs->items[i], &standings[i], call->error));
        save->base_marked |= standings[i].marked;
    }
    return S3CKPT_OK;
}

/* True if this is the checkpoint that was just committed, and its objects are as the commit found them. */
static bool is_published(const struct published *published, const struct save *save)
{
    const struct folder_object *head = published ? folder_head(&published->folder) : NULL;
    return head && save->native && commit_id_compare(&head->id, &save->id) == 0 &&
           folder_fingerprint(&published->folder, save->id.save) == save->fingerprint;
}

static s3ckpt_status examine_head(const struct examiner *examiner, struct folder_summary *summary,
                                  const struct folder *folder, const struct call *call)
{
    struct save *head = summary_head(summary);
    if (!head)
        return S3CKPT_OK;
    const struct published *published = examiner->examination->published;
    bool known = is_published(published, head);
    TRY(read_manifest(examiner->store, summary, head, known ? &published->manifest : NULL, call));
    if (examiner->examination->metric)
        TRY(read_score(head, examiner->examination->metric, call->error));
    if (!examiner->examination->quick && !known)
        TRY(check_objects(examiner->store, summary, head, folder, call));
    return check_needs(examiner, head, folder != NULL, call);
}

/*
 * Records that the save is damaged or too new, if that is what `status` says. Any other failure is returned.
 */
static s3ckpt_status record_fault(struct save *save, s3ckpt_status status, s3ckpt_error *error)
{
    if (status != S3CKPT_DAMAGED && status != S3CKPT_NOT_FOUND && status != S3CKPT_TOO_NEW)
        return status;
    save->soundness = status == S3CKPT_TOO_NEW ? SAVE_TOO_NEW : SAVE_DAMAGED;
    save->problem = strdup(error->message);
    return save->problem ? S3CKPT_OK : fail_memory(error);
}

/*
 * A listing that overlaps a commit or a deletion looks like damage, so damage is only believed on a second
 * look.
 */
static s3ckpt_status settle_head(const struct examiner *examiner, struct folder_summary *summary,
                                 struct folder *folder, const struct call *call)
{
    s3ckpt_status status = examine_head(examiner, summary, NULL, call);
    for (int look = 1;
         look < LOOKS && (status == S3CKPT_NOT_FOUND || (status == S3CKPT_DAMAGED && look == 1)); look++) {
        TRY(summary_refresh(examiner->store, summary, folder, call));
        status = examine_head(examiner, summary, folder, call);
    }
    const struct save *head = summary_head(summary);
    if (!status && head &&
        (head->flagged || damage_is_remembered(examiner->series, summary->name, head->id.save)))
        status = fail(call->error, S3CKPT_DAMAGED,
                      "a reader found bytes that fail their checksum; `s3ckpt verify` shows where, or clears "
                      "this if they have been repaired");
    return status ? record_fault(summary_head(summary), status, call->error) : S3CKPT_OK;
}

/* The mark of a save that was copied in may have been copied in with it, ahead of its manifest. */
static s3ckpt_status examine_marks(struct store *store, const struct folder_summary *summary,
                                   struct save *save, struct folder *folder, const struct call *call)
{
    if (!save->marked && !save->stale_marks)
        return S3CKPT_OK;
    save->half_deleted = save->native;
    if (!save->native)
        TRY(folder_list(store, summary->name, folder, call));
    for (size_t i = 0; i < folder->objects.count && !save->half_deleted; i++) {
        const struct folder_object *object = &folder->objects.items[i];
        if (object->kind == KEY_MARK && strcmp(object->id.save, save->id.save) == 0)
            TRY(mark_was_made_here(store, object->key, &save->half_deleted, call));
    }
    return S3CKPT_OK;
}

static s3ckpt_status examine_folder(void *user, size_t index, const struct call *call)
{
    const struct examiner *examiner = user;
    struct folder_summary *summary = examiner->folders[index];
    SCOPED(folder_free) struct folder folder = {0};
    TRY(settle_head(examiner, summary, &folder, call));
    FOR_EACH (struct save, save, summary->saves) {
        if (save->soundness == SAVE_UNFINISHED)
            TRY(examine_marks(examiner->store, summary, save, &folder, call));
        else if (save != summary->saves.items)
            TRY(record_fault(save, read_manifest(examiner->store, summary, save, NULL, call), call->error));
    }
    summary->examined = true;
    return S3CKPT_OK;
}

s3ckpt_status inventory_examine(struct series *series, struct inventory *inventory,
                                const struct examination *examination, size_t *count, const struct call *call)
{
    SCOPED(array_free) ARRAY(struct folder_summary *) folders = {0};
    FOR_EACH (struct folder_summary, summary, inventory->folders)
        if (!summary->examined && (!examination->wanted || examination->wanted(summary)) &&
            !array_push(&folders, summary))
            return fail_memory(call->error);
    if (count)
        *count = folders.count;
    SCOPED(register_free) struct save_register known = {0};
    if (folders.count)
        TRY(register_make(&known, &inventory->folders, call->error));
    struct examiner examiner = {series, series->store, examination, folders.items, &known};
    return workers_each(series->network, folders.count, examine_folder, &examiner, call);
}

static bool is_known(const struct folder_summary *summary, const struct save_register *known)
{
    FOR_EACH (const struct save, save, summary->saves)
        if (save->soundness != SAVE_UNFINISHED && !register_has_examined(known, summary->name, save->id.save))
            return false;
    return true;
}

s3ckpt_status inventory_take_later(struct series *series, const summary_list *earlier,
                                   struct inventory *later, const struct call *call)
{
    SCOPED(register_free) struct save_register known = {0};
    TRY(register_make(&known, earlier, call->error));
    TRY(inventory_take(series, &(struct scope){.series = true, .others = true}, later, NULL, call));
    FOR_EACH (struct folder_summary, summary, later->folders)
        summary->examined = is_known(summary, &known);
    return inventory_examine(series, later, &(struct examination){.quick = true}, NULL, call);
}
