#include "retain/erase.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "retain/dependents.h"
#include "retain/inventory.h"
#include "retain/unmarked.h"
#include "store/deletion.h"

/*
 * A round is large enough to fill a batch of deletes, and small enough that its listings take some tens of
 * megabytes.
 */
enum { ROUND_FOLDERS = 1000, ROUND_OBJECTS = 200000, MARK_LIMIT = 8192, WITHDRAW_SECONDS = 5 };

/* Objects are deleted in waves, in this order. */
enum wave { LOWER_MANIFESTS, TOP_MANIFESTS, OBJECTS, MARKS };

struct erase_target {
    struct folder_summary *summary;
    struct folder folder; /* This listing was made after the marks were written. */
};

struct eraser {
    struct series *series;
    summary_list *folders;
    ARRAY(struct folder_summary *) order; /* Bases come last, from the highest step down. */
    uint32_t nonce;
    ARRAY(const struct folder_summary *) keepers;
    bool store_full; /* The store has refused a mark for lack of room, so each round takes one folder. */

    /* These belong to the present round. */
    ARRAY(struct erase_target) targets;
    size_t keepers_to_check;
    atomic_bool keeper_lost;
    bool unmarked;          /* The round goes ahead without marks. */
    struct inventory later; /* This shows the whole root after the marks, if the round involves bases. */
    struct save_register standings;
};

s3ckpt_status mark_was_made_here(struct store *store, const char *key, bool *here, const struct call *call)
{
    SCOPED(buffer_free) struct buffer text = {0};
    size_t length = strlen(store->url);
    s3ckpt_status status = store->ops->load(store, key, MARK_LIMIT, &text, call);
    *here = !status && text.size > length && memcmp(text.data, store->url, length) == 0 &&
            text.data[length] == '/' && strcmp(text.data + length + 1, key) == 0;
    return status == S3CKPT_NOT_FOUND || status == S3CKPT_DAMAGED ? S3CKPT_OK : status;
}

/* Aborting an upload cannot harm a checkpoint, so a save that has nothing else needs no mark. */
static bool needs_mark(const struct save *save)
{
    return save_is_dropped(save) && (save->soundness != SAVE_UNFINISHED || save->objects || save->flagged ||
                                     save->half_deleted || save->marked || save->stale_marks);
}

static struct key own_mark(const struct eraser *eraser, const struct folder_summary *summary,
                           const struct save *save)
{
    return key_mark(summary->name, save->id.save, eraser->nonce);
}

/*
 * A mark holds its own URL, but that is only read for a save that was copied in. Other marks are empty, since
 * a full disk still takes an empty file.
 */
static s3ckpt_status put_mark(struct store *store, const char *key, bool native, const struct call *call)
{
    if (!native) {
        SCOPED(buffer_free) struct buffer text = {0};
        buffer_print(&text, "%s/%s", store->url, key);
        s3ckpt_status status =
            text.failed ? fail_memory(call->error) : store_put_bytes(store, key, text.data, text.size, call);
        if (!status || !store_is_full(call->error))
            return status;
    }
    return store_put_bytes(store, key, "", 0, call);
}

static s3ckpt_status mark_target(void *user, size_t index, const struct call *call)
{
    const struct eraser *eraser = user;
    const struct folder_summary *summary = eraser->targets.items[index].summary;
    FOR_EACH (const struct save, save, summary->saves)
        if (needs_mark(save))
            TRY(put_mark(eraser->series->store, own_mark(eraser, summary, save).text, save->native, call));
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
    struct store *store = eraser->series->store;
    FOR_EACH (const struct erase_target, target, eraser->targets)
        FOR_EACH (const struct save, save, target->summary->saves)
            if (needs_mark(save) && was_marked(save))
                return store_remove_key(
                    store, key_mark(target->summary->name, save->id.save, ~eraser->nonce).text, call);
    return S3CKPT_OK;
}

static bool belongs(const struct folder_object *object, const struct save *save)
{
    return object->kind != KEY_FOREIGN && object->kind != KEY_PIN && object->kind != KEY_HOLD &&
           strcmp(object->id.save, save->id.save) == 0;
}

/* True if the save is still the checkpoint, has the same objects, and is neither marked nor flagged. */
static bool still_stands(const struct folder *folder, const struct save *save, int64_t now_ms)
{
    FOR_EACH (const struct folder_object, object, folder->objects)
        if (object->kind == KEY_MARK && belongs(object, save) && !mark_is_stale(object, now_ms))
            return false;
    const struct folder_object *head = folder_head(folder);
    return head && commit_id_compare(&head->id, &save->id) == 0 &&
           !folder_has(folder, save->id.save, KEY_FLAG) &&
           folder_fingerprint(folder, save->id.save) == save->fingerprint;
}

static bool has_needs(const struct save *save)
{
    return save && save->manifest && save->manifest->needs.count;
}

static bool needs_stand(const struct eraser *eraser, const struct save *save)
{
    for (size_t i = 0; has_needs(save) && i < save->manifest->needs.count; i++) {
        const struct need *need = &save->manifest->needs.items[i];
        struct standing standing = register_standing(&eraser->standings, need);
        if (standing.marked || need_check(eraser->series, need, &standing, NULL))
            return false;
    }
    return true;
}

static bool involves_bases(const struct eraser *eraser)
{
    FOR_EACH (const struct erase_target, target, eraser->targets)
        if (dependents_matter(target->summary) || has_needs(summary_head(target->summary)))
            return true;
    for (size_t i = 0; i < eraser->keepers_to_check; i++)
        if (has_needs(summary_head(eraser->keepers.items[i])))
            return true;
    return false;
}

/* A hold goes only once its holder has a manifest, so this must follow the listing that looks for holds. */
static s3ckpt_status look_for_dependents(struct eraser *eraser, const struct call *call)
{
    if (!involves_bases(eraser))
        return S3CKPT_OK;
    eraser->standings.saves.count = 0;
    TRY(inventory_take_later(eraser->series, eraser->folders, &eraser->later, call));
    TRY(register_make(&eraser->standings, &eraser->later.folders, call->error));
    for (size_t i = 0; i < eraser->keepers_to_check; i++)
        if (!needs_stand(eraser, summary_head(eraser->keepers.items[i])))
            atomic_store(&eraser->keeper_lost, true);
    return S3CKPT_OK;
}

/* Lists one folder again. `index` counts the targets first, and then the checkpoints that are kept. */
static s3ckpt_status look_again(void *user, size_t index, const struct call *call)
{
    struct eraser *eraser = user;
    struct store *store = eraser->series->store;
    if (index < eraser->targets.count) {
        struct erase_target *target = &eraser->targets.items[index];
        return folder_list(store, target->summary->name, &target->folder, call);
    }
    const struct folder_summary *keeper = eraser->keepers.items[index - eraser->targets.count];
    SCOPED(folder_free) struct folder folder = {0};
    TRY(folder_list(store, keeper->name, &folder, call));
    if (!still_stands(&folder, summary_head(keeper), store->ops->now_ms(store)))
        atomic_store(&eraser->keeper_lost, true);
    return S3CKPT_OK;
}

static struct save *owner(const struct folder_summary *summary, const struct folder_object *object)
{
    FOR_EACH (struct save, save, summary->saves)
        if (belongs(object, save))
            return save;
    return NULL;
}

/* True if the second listing shows our mark, or if this round goes without marks. */
static bool is_claimed(const struct eraser *eraser, const struct erase_target *target,
                       const struct save *save)
{
    return eraser->unmarked || folder_find(&target->folder, own_mark(eraser, target->summary, save).text);
}

/*
 * True if an unfinished save is recent enough to commit still. Without a mark, nothing would stop it as it is
 * swept.
 */
static bool may_yet_commit(const struct eraser *eraser, const struct erase_target *target,
                           const struct save *save)
{
    if (save->soundness != SAVE_UNFINISHED || save->verdict == DROP_ASKED || save->verdict == DROP_ABANDONED)
        return false;
    if (!folder_has(&target->folder, save->id.save, KEY_OBJECT)) /* Only a mark is left, which landed late. */
        return false;
    int64_t changed_ms = save->changed_ms;
    FOR_EACH (const struct folder_object, object, target->folder.objects)
        if (object->kind == KEY_OBJECT && belongs(object, save))
            changed_ms = MAX(changed_ms, object->modified_ms);
    struct store *store = eraser->series->store;
    return changed_ms <= 0 || changed_ms > store->ops->now_ms(store) - MARK_LIFETIME_MS;
}

/* The committed saves of a folder go or stay together, so that a replaced one never comes back. */
static bool may_drop_commits(const struct eraser *eraser, const struct erase_target *target)
{
    const struct save *head = summary_head(target->summary);
    struct store *store = eraser->series->store;
    if (!head)
        return false;
    if (!save_is_dropped(head))
        return still_stands(&target->folder, head, store->ops->now_ms(store)) && needs_stand(eraser, head);
    FOR_EACH (const struct folder_object, object, target->folder.objects) {
        if (object->kind != KEY_MANIFEST)
            continue;
        const struct save *save = owner(target->summary, object);
        if (!save || save->soundness == SAVE_UNFINISHED || !save_is_dropped(save) ||
            !is_claimed(eraser, target, save))
            return false;
    }
    return head->verdict != DROP_OLD || !atomic_load(&eraser->keeper_lost);
}

/* Replaces the summary's holds by those of the second listing, none of which has been found expired. */
static s3ckpt_status renew_holds(const struct erase_target *target, s3ckpt_error *error)
{
    target->summary->holds.count = 0;
    FOR_EACH (const struct folder_object, object, target->folder.objects)
        if (object->kind == KEY_HOLD && !summary_add_hold(target->summary, object))
            return fail_memory(error);
    return S3CKPT_OK;
}

static void reconsider(const struct eraser *eraser, const struct erase_target *target)
{
    struct folder_summary *summary = target->summary;
    const struct folder *folder = &target->folder;
    bool commits_may_go = may_drop_commits(eraser, target);
    summary->pinned = folder_is_pinned(folder);
    FOR_EACH (struct save, save, summary->saves) {
        if (!needs_mark(save))
            continue;
        bool has_manifest = folder_has(folder, save->id.save, KEY_MANIFEST);
        bool may_go = (save->soundness == SAVE_UNFINISHED ? !has_manifest : commits_may_go) &&
                      is_claimed(eraser, target, save);
        if (save->soundness != SAVE_UNFINISHED && !has_manifest &&
            !folder_has(folder, save->id.save, KEY_OBJECT))
            save->verdict = VANISHED;
        else if (summary->pinned)
            save->verdict = KEEP_PINNED;
        else if (!may_go)
            save->verdict = KEEP_CONTESTED;
        else if (eraser->unmarked && may_yet_commit(eraser, target, save))
            save->verdict = KEEP_NO_ROOM;
    }
}

static bool goes_at(const struct eraser *eraser, const struct erase_target *target,
                    const struct folder_object *object, const struct folder_object *head, enum wave wave)
{
    const struct save *save = owner(target->summary, object);
    struct store *store = eraser->series->store;
    if (!save)
        return false;
    if (object->kind == KEY_MANIFEST)
        return needs_mark(save) && wave == (object == head ? TOP_MANIFESTS : LOWER_MANIFESTS);
    if (object->kind == KEY_OBJECT || object->kind == KEY_FLAG)
        return needs_mark(save) && wave == OBJECTS;
    if (wave != MARKS)
        return false;
    return needs_mark(save) || strcmp(object->key, own_mark(eraser, target->summary, save).text) == 0 ||
           (mark_is_stale(object, store->ops->now_ms(store)) &&
            folder_has(&target->folder, save->id.save, KEY_MANIFEST));
}

static s3ckpt_status delete_wave_of(const struct eraser *eraser, size_t first, size_t end, enum wave wave,
                                    const struct call *call)
{
    struct deletion deletion = {0};
    for (size_t i = first; i < end; i++) {
        const struct erase_target *target = &eraser->targets.items[i];
        const struct folder_object *head = folder_head(&target->folder);
        FOR_EACH (const struct folder_object, object, target->folder.objects)
            if (goes_at(eraser, target, object, head, wave))
                deletion_add(&deletion, object->key);
    }
    return deletion_run(&deletion, eraser->series->store, call);
}

static s3ckpt_status delete_wave(const struct eraser *eraser, enum wave wave, const struct call *call)
{
    return delete_wave_of(eraser, 0, eraser->targets.count, wave, call);
}

/*
 * Takes back our marks as far as it can, so that a failed round holds up no pin or commit. With `spare_only`,
 * it takes them only from saves that another deleter had marked before.
 */
static void withdraw(const struct eraser *eraser, bool spare_only, struct traffic *traffic)
{
    struct deletion marks = {0};
    FOR_EACH (const struct erase_target, target, eraser->targets)
        FOR_EACH (const struct save, save, target->summary->saves)
            if (needs_mark(save) && (!spare_only || was_marked(save)))
                deletion_add(&marks, own_mark(eraser, target->summary, save).text);
    deletion_run(&marks, eraser->series->store, BRIEF_CALL(WITHDRAW_SECONDS, NULL, traffic));
}

/*
 * Returns when the marking began. That is `began_ms`, unless the times on our marks show the store's clock to
 * be ahead.
 */
static int64_t marked_ms(const struct eraser *eraser, int64_t began_ms)
{
    int64_t oldest = INT64_MAX;
    FOR_EACH (const struct erase_target, target, eraser->targets) {
        FOR_EACH (const struct save, save, target->summary->saves) {
            const struct folder_object *mark =
                folder_find(&target->folder, own_mark(eraser, target->summary, save).text);
            if (mark && mark->modified_ms > 0)
                oldest = MIN(oldest, mark->modified_ms);
        }
    }
    return oldest == INT64_MAX ? began_ms : MAX(began_ms, oldest);
}

static s3ckpt_status mark_and_look(struct eraser *eraser, const struct call *call)
{
    struct store *store = eraser->series->store;
    int64_t began_ms = store->ops->now_ms(store);
    s3ckpt_status status =
        workers_each(eraser->series->network, eraser->targets.count, mark_target, eraser, call);
    eraser->unmarked = status && eraser->store_full && store_is_full(call->error);
    if (!eraser->unmarked)
        TRY(status);
    TRY(workers_each(eraser->series->network, eraser->targets.count + eraser->keepers_to_check, look_again,
                     eraser, call));
    TRY(look_for_dependents(eraser, call));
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
    const struct folder_summary *summary = eraser->targets.items[index].summary;
    struct store *store = eraser->series->store;
    bool swept = eraser->unmarked; /* Another deleter without marks may have put the manifest back. */
    FOR_EACH (const struct save, save, summary->saves)
        swept |= save->soundness == SAVE_UNFINISHED && needs_mark(save);
    SCOPED(folder_free) struct folder folder = {0};
    if (swept)
        TRY(folder_list(store, summary->name, &folder, call));
    FOR_EACH (const struct folder_object, object, folder.objects) {
        const struct save *save = object->kind == KEY_MANIFEST ? owner(summary, object) : NULL;
        if (save && needs_mark(save))
            TRY(store_remove_key(store, object->key, call));
    }
    return S3CKPT_OK;
}

static bool holds_a_base(const struct folder_summary *summary)
{
    FOR_EACH (const struct save, save, summary->saves)
        if (save->needed_by[0])
            return true;
    return false;
}

/* The folders without a base go together, and then each other one alone. */
static s3ckpt_status delete_in_order(const struct eraser *eraser, const struct call *call)
{
    for (size_t first = 0, end = 1; first < eraser->targets.count; first = end++) {
        while (end < eraser->targets.count && !holds_a_base(eraser->targets.items[end].summary))
            end++;
        TRY(delete_wave_of(eraser, first, end, LOWER_MANIFESTS, call));
        TRY(delete_wave_of(eraser, first, end, TOP_MANIFESTS, call));
    }
    return S3CKPT_OK;
}

static s3ckpt_status delete_manifests(const struct eraser *eraser, const struct call *call)
{
    const struct erase_target *target = eraser->targets.items;
    struct save *head = eraser->unmarked ? summary_head(target->summary) : NULL;
    if (!head || !needs_mark(head))
        return delete_in_order(eraser, call);

    bool pinned;
    TRY(delete_wave(eraser, LOWER_MANIFESTS, call));
    TRY(unmarked_delete_manifest(eraser->series->store, target->summary, &pinned, call));
    target->summary->pinned = pinned;
    for (size_t i = 0; i < target->summary->saves.count && pinned; i++)
        target->summary->saves.items[i].verdict = KEEP_PINNED;
    return S3CKPT_OK;
}

/* Without marks, only the loss of its manifest stops a commit from building on a save. */
static s3ckpt_status spare_late_bases(struct eraser *eraser, const struct call *call)
{
    TRY(look_for_dependents(eraser, call));
    return dependents_protect(eraser->folders, &eraser->later.folders, call->error);
}

/* A failure leaves a mark on each save, since a delete that was sent may yet land. */
static s3ckpt_status delete_saves(struct eraser *eraser, struct cancel *lease, const struct call *call)
{
    struct traffic traffic = {0};
    s3ckpt_status status = delete_manifests(eraser, &(struct call){lease, &traffic, call->error});
    if (!status && eraser->unmarked)
        status = spare_late_bases(eraser, &(struct call){call->cancel, &traffic, call->error});
    if (!status)
        status = delete_wave(eraser, OBJECTS, &(struct call){call->cancel, &traffic, call->error});
    traffic_add(call->traffic, &traffic);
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
    FOR_EACH (const struct erase_target, target, eraser->targets) {
        reconsider(eraser, target);
        TRY(renew_holds(target, call->error));
    }
    TRY(dependents_protect(eraser->folders, &eraser->later.folders, call->error));
    TRY(delete_saves(eraser, &lease, call));
    FOR_EACH (const struct erase_target, target, eraser->targets)
        FOR_EACH (struct save, save, target->summary->saves)
            save->erased = needs_mark(save);
    TRY(workers_each(eraser->series->network, eraser->targets.count, delete_late_manifests, eraser, call));
    return delete_wave(eraser, MARKS, call);
}

static bool is_target(const struct folder_summary *summary)
{
    FOR_EACH (const struct save, save, summary->saves)
        if (needs_mark(save) || (save->stale_marks && save->soundness != SAVE_UNFINISHED))
            return true;
    return false;
}

/* Chooses the next round's targets, starting at the folder *next. */
static void fill_round(struct eraser *eraser, size_t *next)
{
    size_t most = eraser->store_full ? 1 : MAX((size_t)ROUND_FOLDERS, eraser->keepers.count), objects = 0;
    eraser->targets.count = eraser->keepers_to_check = 0;
    for (; *next < eraser->order.count && eraser->targets.count < most && objects < ROUND_OBJECTS; ++*next) {
        struct folder_summary *summary = eraser->order.items[*next];
        summary->waiting = false;
        if (!is_target(summary))
            continue;
        eraser->targets.items[eraser->targets.count++] = (struct erase_target){.summary = summary};
        for (size_t i = 0; i < summary->saves.count; i++)
            objects += summary->saves.items[i].objects;
        if (summary->saves.items[0].verdict == DROP_OLD)
            eraser->keepers_to_check = eraser->keepers.count;
    }
}

static s3ckpt_status abort_uploads(void *user, size_t index, const struct call *call)
{
    const struct eraser *eraser = user;
    struct store *store = eraser->series->store;
    const struct folder_summary *summary = &eraser->folders->items[index];
    FOR_EACH (struct save, save, summary->saves) {
        if (!save_is_dropped(save) && !save->orphan_uploads)
            continue;
        FOR_EACH (const struct open_upload, upload, summary->uploads)
            if (strcmp(upload->save, save->id.save) == 0)
                TRY(store->ops->abort_upload(store, upload->key, upload->id, call));
        save->erased |= save_is_dropped(save) && !needs_mark(save);
    }
    return S3CKPT_OK;
}

static s3ckpt_status abort_all_uploads(struct eraser *eraser, const struct call *call)
{
    for (size_t i = 0; i < eraser->folders->count; i++)
        if (eraser->folders->items[i].uploads.count)
            return workers_each(eraser->series->network, eraser->folders->count, abort_uploads, eraser, call);
    return S3CKPT_OK;
}

static int dependents_first(const void *left, const void *right)
{
    const struct folder_summary *a = *(const struct folder_summary *const *)left;
    const struct folder_summary *b = *(const struct folder_summary *const *)right;
    int order = COMPARE(holds_a_base(a), holds_a_base(b));
    if (!order && holds_a_base(a))
        order = COMPARE(b->step, a->step);
    return order ? order : COMPARE(a, b);
}

static s3ckpt_status put_in_order(struct eraser *eraser, s3ckpt_error *error)
{
    TRY(dependents_name(eraser->folders, error));
    FOR_EACH (struct folder_summary, summary, *eraser->folders)
        if (!array_push(&eraser->order, summary))
            return fail_memory(error);
    sort_items(eraser->order.items, eraser->order.count, sizeof(struct folder_summary *), dependents_first);
    return S3CKPT_OK;
}

static s3ckpt_status delete_expired_holds(const struct eraser *eraser, const struct call *call)
{
    struct deletion deletion = {0};
    FOR_EACH (const struct folder_summary, summary, *eraser->folders)
        FOR_EACH (const struct hold, hold, summary->holds)
            if (hold->expired)
                deletion_add(&deletion, key_hold(summary->name, hold->save, hold->holder).text);
    return deletion_run(&deletion, eraser->series->store, call);
}

static s3ckpt_status erase_rounds(struct eraser *eraser, const struct call *call)
{
    TRY(random_nonce(&eraser->nonce, call->error));
    TRY(put_in_order(eraser, call->error));
    TRY(delete_expired_holds(eraser, call));
    for (size_t next = 0; next < eraser->folders->count;) {
        size_t first = next;
        bool no_room = false;
        for (size_t i = next; i < eraser->order.count; i++)
            eraser->order.items[i]->waiting = true;
        fill_round(eraser, &next);
        s3ckpt_status status = erase_round(eraser, &no_room, call);
        for (size_t t = 0; t < eraser->targets.count; t++)
            folder_free(&eraser->targets.items[t].folder);
        if (!no_room || eraser->store_full) {
            TRY(status);
            continue;
        }
        /*
         * Aborting uploads may make room for marks. The marks get new keys, since the deletion of the old
         * ones may land late.
         */
        TRY(abort_all_uploads(eraser, call));
        TRY(random_nonce(&eraser->nonce, call->error));
        eraser->store_full = true;
        next = first;
    }
    return eraser->store_full ? S3CKPT_OK : abort_all_uploads(eraser, call);
}

s3ckpt_status erase_dropped(struct series *series, summary_list *folders, const struct call *call)
{
    struct eraser eraser = {.series = series, .folders = folders};
    s3ckpt_error error;
    bool room =
        array_reserve(&eraser.keepers, folders->count) && array_reserve(&eraser.targets, folders->count);
    for (size_t i = 0; i < folders->count && room; i++) {
        const struct save *head = summary_head(&folders->items[i]);
        if (head && head->relied_on)
            eraser.keepers.items[eraser.keepers.count++] = &folders->items[i];
    }
    s3ckpt_status status = room ? erase_rounds(&eraser, &(struct call){call->cancel, call->traffic, &error})
                                : fail_memory(&error);
    inventory_free(&eraser.later);
    register_free(&eraser.standings);
    free(eraser.order.items);
    free(eraser.keepers.items);
    free(eraser.targets.items);
    return status ? error_copy(call->error, &error) : S3CKPT_OK;
}
