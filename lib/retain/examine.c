#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "retain/damage.h"
#include "retain/erase.h"
#include "retain/inventory.h"
#include "survey/records.h"

enum { LOOKS = 3 };

struct round {
    s3ckpt_root *root;
    struct store *store;
    const struct examination *examination;
    ARRAY(struct slot *) slots;
};

static s3ckpt_status read_manifest(struct store *store, const struct slot *slot, struct save *save,
                                   const struct call *call)
{
    struct manifest *manifest = malloc(sizeof *manifest);
    if (!manifest)
        return fail_memory(call->error);
    s3ckpt_status status = manifest_load(store, slot->name, &save->id, manifest, call);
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
    json_t *metadata =
        json_loads(save->manifest->metadata, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &detail);
    /* It has been parsed before, and a score that went missing could cost the best checkpoint. */
    if (!metadata)
        return fail_memory(error);
    const json_t *value = json_object_get(metadata, metric);
    save->has_score = json_is_number(value);
    save->score = json_number_value(value);
    json_decref(metadata);
    return S3CKPT_OK;
}

static s3ckpt_status add_fingerprint(void *user, const char *key, uint64_t size)
{
    *(uint64_t *)user += object_fingerprint(key, size);
    return S3CKPT_OK;
}

/*
 * Listings are not kept, since a root may hold millions of objects. So the first look, with no `folder`,
 * compares fingerprints, and only a checkpoint that fails that is listed again and checked by key.
 */
static s3ckpt_status check_objects(struct store *store, const struct slot *slot, const struct save *save,
                                   const struct folder *folder, const struct call *call)
{
    const struct manifest *manifest = save->manifest;
    if (folder)
        TRY(folder_expect(folder, key_catalog(slot->name, save->id.save, manifest->catalog_nonce).text,
                          manifest->catalog.size, call->error));
    struct catalog catalog;
    uint64_t expected = 0;
    s3ckpt_status status = catalog_load(store, slot->name, manifest, &catalog, call);
    if (!status)
        status = folder ? folder_check(folder, manifest, &catalog, call->error)
                        : catalog_objects(&catalog, manifest, slot->name, add_fingerprint, &expected);
    if (!status && !folder && expected != save->fingerprint)
        status = S3CKPT_DAMAGED;
    catalog_free(&catalog);
    return status;
}

static s3ckpt_status examine_head(const struct round *round, struct slot *slot, const struct folder *folder,
                                  const struct call *call)
{
    struct save *head = slot_head(slot);
    if (!head)
        return S3CKPT_OK;
    TRY(read_manifest(round->store, slot, head, call));
    if (round->examination->metric)
        TRY(read_score(head, round->examination->metric, call->error));
    return round->examination->quick ? S3CKPT_OK : check_objects(round->store, slot, head, folder, call);
}

/* Turns a fault of the save's own into its soundness. */
static s3ckpt_status record_fault(struct save *save, s3ckpt_status status, s3ckpt_error *error)
{
    if (status != S3CKPT_DAMAGED && status != S3CKPT_NOT_FOUND && status != S3CKPT_TOO_NEW)
        return status;
    save->soundness = status == S3CKPT_TOO_NEW ? SAVE_TOO_NEW : SAVE_DAMAGED;
    save->problem = strdup(error->message);
    return save->problem ? S3CKPT_OK : fail_memory(error);
}

/* A listing that overlaps a commit or a deletion looks like damage, so that is believed on a second look. */
static s3ckpt_status settle_head(const struct round *round, struct slot *slot, struct folder *folder,
                                 const struct call *call)
{
    s3ckpt_status status = examine_head(round, slot, NULL, call);
    for (int look = 1;
         look < LOOKS && (status == S3CKPT_NOT_FOUND || (status == S3CKPT_DAMAGED && look == 1)); look++) {
        TRY(slot_list_folder(round->store, slot, folder, call));
        status = examine_head(round, slot, folder, call);
    }
    const struct save *head = slot_head(slot);
    if (!status && head && (head->flagged || damage_is_remembered(round->root, slot->name, head->id.save)))
        status = fail(call->error, S3CKPT_DAMAGED,
                      "a reader found bytes that fail their checksum; `s3ckpt verify` shows where, or clears "
                      "this if they have been repaired");
    return status ? record_fault(slot_head(slot), status, call->error) : S3CKPT_OK;
}

/* The mark of a save that was copied in may have been copied in with it, ahead of its manifest. */
static s3ckpt_status examine_marks(struct store *store, const struct slot *slot, struct save *save,
                                   struct folder *folder, const struct call *call)
{
    if (!save->marked && !save->stale_marks)
        return S3CKPT_OK;
    save->half_deleted = save->native;
    if (!save->native)
        TRY(folder_list(store, slot->name, folder, call));
    for (size_t i = 0; i < folder->objects.count && !save->half_deleted; i++) {
        const struct folder_object *object = &folder->objects.items[i];
        if (object->kind == KEY_MARK && strcmp(object->id.save, save->id.save) == 0)
            TRY(mark_was_made_here(store, object->key, &save->half_deleted, call));
    }
    return S3CKPT_OK;
}

static s3ckpt_status examine_slot(void *user, size_t index, const struct call *call)
{
    const struct round *round = user;
    struct slot *slot = round->slots.items[index];
    struct folder folder = {0};
    s3ckpt_status status = settle_head(round, slot, &folder, call);
    for (size_t i = 0; i < slot->saves.count && !status; i++) {
        struct save *save = &slot->saves.items[i];
        if (save->soundness == SAVE_UNFINISHED)
            status = examine_marks(round->store, slot, save, &folder, call);
        else if (i > 0)
            status = record_fault(save, read_manifest(round->store, slot, save, call), call->error);
    }
    folder_free(&folder);
    slot->examined = !status;
    return status;
}

s3ckpt_status inventory_examine(s3ckpt_root *root, struct inventory *inventory,
                                const struct examination *examination, size_t *count, const struct call *call)
{
    struct round round = {.root = root, .store = root->store, .examination = examination};
    if (!array_reserve(&round.slots, inventory->slots.count))
        return fail_memory(call->error);
    for (size_t i = 0; i < inventory->slots.count; i++) {
        struct slot *slot = &inventory->slots.items[i];
        if (!slot->examined && (!examination->wanted || examination->wanted(slot)))
            round.slots.items[round.slots.count++] = slot;
    }
    if (count)
        *count = round.slots.count;
    s3ckpt_status status = workers_each(root->network, round.slots.count, examine_slot, &round, call);
    free(round.slots.items);
    return status;
}
