#include "retain/erase.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/random.h"
#include "retain/unmarked.h"

/* A round fills a batch of deletes, and its listings fit in some tens of megabytes. */
enum { ROUND_SLOTS = 1000, ROUND_OBJECTS = 200000, MARK_LIMIT = 8192, WITHDRAW_SECONDS = 5 };

/* The order of deletion. */
enum stage { LOWER_MANIFESTS, TOP_MANIFESTS, OBJECTS, MARKS };

struct target {
    struct slot *slot;
    struct folder folder; /* listed after the marks were written */
};

struct eraser {
    s3ckpt_root *root;
    uint32_t nonce;
    ARRAY(const struct slot *) keepers;
    bool cramped; /* the store has been too full for a mark, so each round takes one slot */

    /* Of one round. */
    ARRAY(struct target) targets;
    size_t keepers_to_check;
    atomic_bool keeper_lost;
    bool unmarked; /* it goes ahead without marks */
};

s3ckpt_status mark_was_made_here(struct store *store, const char *key, bool *here, const struct call *call)
{
    struct buffer text = {0};
    size_t length = strlen(store->url);
    s3ckpt_status status = store->ops->load(store, key, MARK_LIMIT, &text, call);
    *here = !status && text.size > length && memcmp(text.data, store->url, length) == 0 &&
            text.data[length] == '/' && strcmp(text.data + length + 1, key) == 0;
    buffer_free(&text);
    return status == S3CKPT_NOT_FOUND || status == S3CKPT_DAMAGED ? S3CKPT_OK : status;
}

/* Aborting an upload cannot harm a checkpoint, so a save that has nothing else needs no mark. */
static bool needs_mark(const struct save *save)
{
    return save_is_dropped(save) && (save->soundness != SAVE_UNFINISHED || save->objects || save->flagged ||
                                     save->half_deleted || save->marked || save->stale_marks);
}

static struct key own_mark(const struct eraser *eraser, const struct slot *slot, const struct save *save)
{
    return key_mark(slot->name, save->id.save, eraser->nonce);
}

/* A full disk still takes an empty file. Only the marks of a save that was copied in are ever read. */
static s3ckpt_status put_mark(struct store *store, const char *key, bool native, const struct call *call)
{
    if (!native) {
        struct buffer text = {0};
        buffer_print(&text, "%s/%s", store->url, key);
        s3ckpt_status status =
            text.failed ? fail_memory(call->error) : store_put_bytes(store, key, text.data, text.size, call);
        buffer_free(&text);
        if (!status || !store_is_full(call->error))
            return status;
    }
    return store_put_bytes(store, key, "", 0, call);
}

static s3ckpt_status mark_target(void *user, size_t index, const struct call *call)
{
    const struct eraser *eraser = user;
    const struct slot *slot = eraser->targets.items[index].slot;
    for (size_t i = 0; i < slot->saves.count; i++) {
        const struct save *save = &slot->saves.items[i];
        if (needs_mark(save))
            TRY(put_mark(eraser->root->store, own_mark(eraser, slot, save).text, save->native, call));
    }
    return S3CKPT_OK;
}

static bool was_marked(const struct save *save)
{
    return save->marked || save->stale_marks;
}

/*
 * Marks would pile up in a store that takes writes and refuses deletes. So before a save gets a second one,
 * the store must accept the deletion of a mark that nobody has written.
 */
static s3ckpt_status try_deleting(const struct eraser *eraser, const struct call *call)
{
    struct store *store = eraser->root->store;
    for (size_t t = 0; t < eraser->targets.count; t++) {
        const struct slot *slot = eraser->targets.items[t].slot;
        for (size_t i = 0; i < slot->saves.count; i++) {
            const struct save *save = &slot->saves.items[i];
            if (needs_mark(save) && was_marked(save)) {
                struct key absent = key_mark(slot->name, save->id.save, ~eraser->nonce);
                return store->ops->remove(store, (const char *const[]){absent.text}, 1, call);
            }
        }
    }
    return S3CKPT_OK;
}

static bool belongs(const struct folder_object *object, const struct save *save)
{
    return object->kind != KEY_FOREIGN && object->kind != KEY_PIN &&
           strcmp(object->id.save, save->id.save) == 0;
}

static bool holds(const struct folder *folder, const struct save *save, enum key_kind kind)
{
    for (size_t i = 0; i < folder->objects.count; i++)
        if (folder->objects.items[i].kind == kind && belongs(&folder->objects.items[i], save))
            return true;
    return false;
}

/* Whether the save is still the checkpoint, with the objects that it had, and is neither marked nor flagged.
 */
static bool still_stands(const struct folder *folder, const struct save *save, int64_t now_ms)
{
    const struct folder_object *head = folder_head(folder);
    uint64_t fingerprint = 0;
    for (size_t i = 0; i < folder->objects.count; i++) {
        const struct folder_object *object = &folder->objects.items[i];
        if (object->kind == KEY_MARK && belongs(object, save) && !mark_is_stale(object, now_ms))
            return false;
        if (object->kind == KEY_FLAG && belongs(object, save))
            return false;
        if (object->kind == KEY_OBJECT && belongs(object, save))
            fingerprint += object_fingerprint(object->key, object->size);
    }
    return head && commit_id_compare(&head->id, &save->id) == 0 && fingerprint == save->fingerprint;
}

/* The targets come first, then the keepers. */
static s3ckpt_status look_again(void *user, size_t index, const struct call *call)
{
    struct eraser *eraser = user;
    struct store *store = eraser->root->store;
    if (index < eraser->targets.count) {
        struct target *target = &eraser->targets.items[index];
        return folder_list(store, target->slot->name, &target->folder, call);
    }
    const struct slot *keeper = eraser->keepers.items[index - eraser->targets.count];
    struct folder folder = {0};
    s3ckpt_status status = folder_list(store, keeper->name, &folder, call);
    if (!status && !still_stands(&folder, slot_head(keeper), store->ops->now_ms(store)))
        atomic_store(&eraser->keeper_lost, true);
    folder_free(&folder);
    return status;
}

static struct save *owner(const struct slot *slot, const struct folder_object *object)
{
    for (size_t i = 0; i < slot->saves.count; i++)
        if (belongs(object, &slot->saves.items[i]))
            return &slot->saves.items[i];
    return NULL;
}

/* Whether the second listing shows our mark, if this round has marks. */
static bool is_claimed(const struct eraser *eraser, const struct target *target, const struct save *save)
{
    return eraser->unmarked || folder_find(&target->folder, own_mark(eraser, target->slot, save).text);
}

/* Without a mark nothing would stop an unfinished save from committing as it is swept. */
static bool may_yet_commit(const struct eraser *eraser, const struct target *target, const struct save *save)
{
    if (save->soundness != SAVE_UNFINISHED || save->verdict == DROP_ASKED || save->verdict == DROP_ABANDONED)
        return false;
    if (!holds(&target->folder, save, KEY_OBJECT)) /* only a mark is left, which landed late */
        return false;
    int64_t changed_ms = save->changed_ms;
    for (size_t i = 0; i < target->folder.objects.count; i++) {
        const struct folder_object *object = &target->folder.objects.items[i];
        if (object->kind == KEY_OBJECT && belongs(object, save))
            changed_ms = MAX(changed_ms, object->modified_ms);
    }
    struct store *store = eraser->root->store;
    return changed_ms <= 0 || changed_ms > store->ops->now_ms(store) - MARK_LIFETIME_MS;
}

/* The committed saves of a slot go or stay together, so that a replaced one never comes back. */
static bool may_drop_commits(const struct eraser *eraser, const struct target *target)
{
    const struct save *head = slot_head(target->slot);
    struct store *store = eraser->root->store;
    if (!head)
        return false;
    if (!save_is_dropped(head))
        return still_stands(&target->folder, head, store->ops->now_ms(store));
    for (size_t i = 0; i < target->folder.objects.count; i++) {
        const struct folder_object *object = &target->folder.objects.items[i];
        if (object->kind != KEY_MANIFEST)
            continue;
        const struct save *save = owner(target->slot, object);
        if (!save || save->soundness == SAVE_UNFINISHED || !save_is_dropped(save) ||
            !is_claimed(eraser, target, save))
            return false;
    }
    return head->verdict != DROP_OLD || !atomic_load(&eraser->keeper_lost);
}

static void reconsider(const struct eraser *eraser, const struct target *target)
{
    struct slot *slot = target->slot;
    const struct folder *folder = &target->folder;
    bool commits_may_go = may_drop_commits(eraser, target);
    slot->pinned = folder_find(folder, key_pin(slot->name).text) != NULL;
    for (size_t i = 0; i < slot->saves.count; i++) {
        struct save *save = &slot->saves.items[i];
        if (!needs_mark(save))
            continue;
        bool has_manifest = holds(folder, save, KEY_MANIFEST);
        bool may_go = (save->soundness == SAVE_UNFINISHED ? !has_manifest : commits_may_go) &&
                      is_claimed(eraser, target, save);
        if (save->soundness != SAVE_UNFINISHED && !has_manifest && !holds(folder, save, KEY_OBJECT))
            save->verdict = VANISHED;
        else if (slot->pinned)
            save->verdict = KEEP_PINNED;
        else if (!may_go)
            save->verdict = KEEP_CONTESTED;
        else if (eraser->unmarked && may_yet_commit(eraser, target, save))
            save->verdict = KEEP_NO_ROOM;
    }
}

static bool goes_at(const struct eraser *eraser, const struct target *target,
                    const struct folder_object *object, const struct folder_object *head, enum stage stage)
{
    const struct save *save = owner(target->slot, object);
    struct store *store = eraser->root->store;
    if (!save)
        return false;
    if (object->kind == KEY_MANIFEST)
        return needs_mark(save) && stage == (object == head ? TOP_MANIFESTS : LOWER_MANIFESTS);
    if (object->kind == KEY_OBJECT || object->kind == KEY_FLAG)
        return needs_mark(save) && stage == OBJECTS;
    if (stage != MARKS)
        return false;
    return needs_mark(save) || strcmp(object->key, own_mark(eraser, target->slot, save).text) == 0 ||
           (mark_is_stale(object, store->ops->now_ms(store)) && holds(&target->folder, save, KEY_MANIFEST));
}

static s3ckpt_status delete_stage(const struct eraser *eraser, enum stage stage, const struct call *call)
{
    struct store *store = eraser->root->store;
    ARRAY(const char *) keys = {0};
    bool gathered = true;
    for (size_t t = 0; t < eraser->targets.count; t++) {
        const struct target *target = &eraser->targets.items[t];
        const struct folder_object *head = folder_head(&target->folder);
        for (size_t i = 0; i < target->folder.objects.count && gathered; i++)
            if (goes_at(eraser, target, &target->folder.objects.items[i], head, stage))
                gathered = array_push(&keys, target->folder.objects.items[i].key);
    }
    s3ckpt_status status = gathered ? S3CKPT_OK : fail_memory(call->error);
    if (!status && keys.count)
        status = store->ops->remove(store, keys.items, keys.count, call);
    free(keys.items);
    return status;
}

/*
 * Takes back the marks, as far as it can, so that a failed round holds up no pin or commit. With
 * `spare_only`, a save keeps ours unless it had one before.
 */
static void withdraw(const struct eraser *eraser, bool spare_only, struct traffic *traffic)
{
    struct store *store = eraser->root->store;
    struct cancel cancel = {.deadline = clock_now() + WITHDRAW_SECONDS};
    ARRAY(char *) keys = {0};
    for (size_t t = 0; t < eraser->targets.count; t++) {
        const struct slot *slot = eraser->targets.items[t].slot;
        for (size_t i = 0; i < slot->saves.count; i++) {
            const struct save *save = &slot->saves.items[i];
            char *key = needs_mark(save) && (!spare_only || was_marked(save))
                            ? strdup(own_mark(eraser, slot, save).text)
                            : NULL;
            if (key && !array_push(&keys, key))
                free(key);
        }
    }
    s3ckpt_error ignored;
    if (keys.count)
        store->ops->remove(store, (const char *const *)keys.items, keys.count,
                           &(struct call){&cancel, traffic, &ignored});
    for (size_t i = 0; i < keys.count; i++)
        free(keys.items[i]);
    free(keys.items);
}

/* When the marking began. Our marks correct `began_ms` if writing them showed the store's clock to be ahead.
 */
static int64_t marked_ms(const struct eraser *eraser, int64_t began_ms)
{
    int64_t oldest = INT64_MAX;
    for (size_t t = 0; t < eraser->targets.count; t++) {
        const struct target *target = &eraser->targets.items[t];
        for (size_t i = 0; i < target->slot->saves.count; i++) {
            const struct folder_object *mark = folder_find(
                &target->folder, own_mark(eraser, target->slot, &target->slot->saves.items[i]).text);
            if (mark && mark->modified_ms > 0)
                oldest = MIN(oldest, mark->modified_ms);
        }
    }
    return oldest == INT64_MAX ? began_ms : MAX(began_ms, oldest);
}

static s3ckpt_status mark_and_look(struct eraser *eraser, const struct call *call)
{
    struct store *store = eraser->root->store;
    int64_t began_ms = store->ops->now_ms(store);
    s3ckpt_status status =
        workers_each(eraser->root->network, eraser->targets.count, mark_target, eraser, call);
    eraser->unmarked = status && eraser->cramped && store_is_full(call->error);
    if (!eraser->unmarked)
        TRY(status);
    TRY(workers_each(eraser->root->network, eraser->targets.count + eraser->keepers_to_check, look_again,
                     eraser, call));
    /* The call's deadline does not count time that the machine spent suspended. */
    if (store->ops->now_ms(store) - marked_ms(eraser, began_ms) > DELETER_LEASE_MS)
        return fail(call->error, S3CKPT_TIMEOUT,
                    "marking what to delete in %s took so long that the marks may have expired; try again",
                    store->url);
    return S3CKPT_OK;
}

/* A manifest may have landed while its save was being swept. It must not be left to pass for a checkpoint. */
static s3ckpt_status delete_late_manifests(void *user, size_t index, const struct call *call)
{
    const struct eraser *eraser = user;
    const struct slot *slot = eraser->targets.items[index].slot;
    struct store *store = eraser->root->store;
    bool swept = eraser->unmarked; /* another deleter without marks may have put the manifest back */
    for (size_t i = 0; i < slot->saves.count; i++)
        swept |= slot->saves.items[i].soundness == SAVE_UNFINISHED && needs_mark(&slot->saves.items[i]);
    struct folder folder = {0};
    s3ckpt_status status = swept ? folder_list(store, slot->name, &folder, call) : S3CKPT_OK;
    for (size_t i = 0; i < folder.objects.count && !status; i++) {
        const struct folder_object *object = &folder.objects.items[i];
        const struct save *save = object->kind == KEY_MANIFEST ? owner(slot, object) : NULL;
        if (save && needs_mark(save))
            status = store->ops->remove(store, (const char *const[]){object->key}, 1, call);
    }
    folder_free(&folder);
    return status;
}

static s3ckpt_status delete_manifests(const struct eraser *eraser, const struct call *call)
{
    TRY(delete_stage(eraser, LOWER_MANIFESTS, call));
    const struct target *target = eraser->targets.items;
    struct save *head = eraser->unmarked ? slot_head(target->slot) : NULL;
    if (!head || !needs_mark(head))
        return delete_stage(eraser, TOP_MANIFESTS, call);

    bool pinned;
    TRY(unmarked_delete_manifest(eraser->root->store, target->slot, &pinned, call));
    target->slot->pinned = pinned;
    for (size_t i = 0; i < target->slot->saves.count && pinned; i++)
        target->slot->saves.items[i].verdict = KEEP_PINNED;
    return S3CKPT_OK;
}

/* A failure leaves a mark on each save, since a delete that was sent may yet land. */
static s3ckpt_status delete_saves(const struct eraser *eraser, struct cancel *lease, const struct call *call)
{
    struct traffic traffic = {0};
    s3ckpt_status status = delete_manifests(eraser, &(struct call){lease, &traffic, call->error});
    if (!status)
        status = delete_stage(eraser, OBJECTS, &(struct call){call->cancel, &traffic, call->error});
    if (call->traffic) {
        atomic_fetch_add(&call->traffic->requests, traffic.requests);
        atomic_fetch_add(&call->traffic->retries, traffic.retries);
    }
    /* A delete that was refused outright will not land, and is likely to be refused every time. */
    if (status && !traffic.retries && (status == S3CKPT_DENIED || call->error->http_status / 100 == 4))
        withdraw(eraser, true, call->traffic);
    return status;
}

/* Sets *no_room if it has deleted nothing because the store is too full for the marks. */
static s3ckpt_status erase_round(struct eraser *eraser, bool *no_room, const struct call *call)
{
    struct cancel lease = {.deadline = clock_now() + (double)DELETER_LEASE_MS / 1000, .parent = call->cancel};
    TRY(try_deleting(eraser, call));
    s3ckpt_status status = mark_and_look(eraser, &(struct call){&lease, call->traffic, call->error});
    if (status) {
        *no_room = store_is_full(call->error);
        withdraw(eraser, false, call->traffic);
        return status;
    }
    for (size_t t = 0; t < eraser->targets.count; t++)
        reconsider(eraser, &eraser->targets.items[t]);
    TRY(delete_saves(eraser, &lease, call));
    for (size_t t = 0; t < eraser->targets.count; t++) {
        const struct slot *slot = eraser->targets.items[t].slot;
        for (size_t i = 0; i < slot->saves.count; i++)
            slot->saves.items[i].erased = needs_mark(&slot->saves.items[i]);
    }
    TRY(workers_each(eraser->root->network, eraser->targets.count, delete_late_manifests, eraser, call));
    return delete_stage(eraser, MARKS, call);
}

static bool is_target(const struct slot *slot)
{
    for (size_t i = 0; i < slot->saves.count; i++) {
        const struct save *save = &slot->saves.items[i];
        if (needs_mark(save) || (save->stale_marks && save->soundness != SAVE_UNFINISHED))
            return true;
    }
    return false;
}

/* Takes the next round's targets, from slot *next on. The keepers are listed once a round. */
static void fill_round(struct eraser *eraser, slot_list *slots, size_t *next)
{
    size_t most = eraser->cramped ? 1 : MAX((size_t)ROUND_SLOTS, eraser->keepers.count), objects = 0;
    eraser->targets.count = eraser->keepers_to_check = 0;
    for (; *next < slots->count && eraser->targets.count < most && objects < ROUND_OBJECTS; ++*next) {
        struct slot *slot = &slots->items[*next];
        if (!is_target(slot))
            continue;
        eraser->targets.items[eraser->targets.count++] = (struct target){.slot = slot};
        for (size_t i = 0; i < slot->saves.count; i++)
            objects += slot->saves.items[i].objects;
        if (slot->saves.items[0].verdict == DROP_OLD)
            eraser->keepers_to_check = eraser->keepers.count;
    }
}

struct aborts {
    struct store *store;
    slot_list *slots;
};

static s3ckpt_status abort_uploads(void *user, size_t index, const struct call *call)
{
    const struct aborts *aborts = user;
    const struct slot *slot = &aborts->slots->items[index];
    for (size_t i = 0; i < slot->saves.count; i++) {
        struct save *save = &slot->saves.items[i];
        if (!save_is_dropped(save) && !save->stray_uploads)
            continue;
        for (size_t u = 0; u < slot->uploads.count; u++) {
            const struct open_upload *upload = &slot->uploads.items[u];
            if (strcmp(upload->save, save->id.save) == 0)
                TRY(aborts->store->ops->abort_upload(aborts->store, upload->key, upload->id, call));
        }
        save->erased |= save_is_dropped(save) && !needs_mark(save);
    }
    return S3CKPT_OK;
}

static s3ckpt_status abort_all_uploads(s3ckpt_root *root, slot_list *slots, const struct call *call)
{
    for (size_t i = 0; i < slots->count; i++)
        if (slots->items[i].uploads.count)
            return workers_each(root->network, slots->count, abort_uploads,
                                &(struct aborts){root->store, slots}, call);
    return S3CKPT_OK;
}

static s3ckpt_status draw_nonce(struct eraser *eraser, s3ckpt_error *error)
{
    char digits[9] = "";
    TRY(random_hex(digits, sizeof digits - 1, error));
    eraser->nonce = (uint32_t)strtoul(digits, NULL, 16);
    return S3CKPT_OK;
}

static s3ckpt_status erase_rounds(struct eraser *eraser, slot_list *slots, const struct call *call)
{
    TRY(draw_nonce(eraser, call->error));
    for (size_t next = 0; next < slots->count;) {
        size_t first = next;
        bool no_room = false;
        fill_round(eraser, slots, &next);
        s3ckpt_status status = erase_round(eraser, &no_room, call);
        for (size_t t = 0; t < eraser->targets.count; t++)
            folder_free(&eraser->targets.items[t].folder);
        if (!no_room || eraser->cramped) {
            TRY(status);
            continue;
        }
        /* Aborting uploads may make room for marks. They get new keys, since a withdrawal may land late. */
        TRY(abort_all_uploads(eraser->root, slots, call));
        TRY(draw_nonce(eraser, call->error));
        eraser->cramped = true;
        next = first;
    }
    return eraser->cramped ? S3CKPT_OK : abort_all_uploads(eraser->root, slots, call);
}

s3ckpt_status erase_dropped(s3ckpt_root *root, slot_list *slots, const struct call *call)
{
    struct eraser eraser = {.root = root};
    s3ckpt_error error;
    bool room = array_reserve(&eraser.keepers, slots->count) && array_reserve(&eraser.targets, slots->count);
    for (size_t i = 0; i < slots->count && room; i++) {
        const struct save *head = slot_head(&slots->items[i]);
        if (head && head->relied_on)
            eraser.keepers.items[eraser.keepers.count++] = &slots->items[i];
    }
    s3ckpt_status status =
        room ? erase_rounds(&eraser, slots, &(struct call){call->cancel, call->traffic, &error})
             : fail_memory(&error);
    free(eraser.keepers.items);
    free(eraser.targets.items);
    return status ? error_copy(call->error, &error) : S3CKPT_OK;
}
