#include "commit/commit.h"

#include <stdlib.h>
#include <string.h>

#include "series/needs.h"
#include "series/records.h"
#include "store/deletion.h"

/* A fresh commit waits this long for a deleter to take its mark away. */
#define MARK_SECONDS 30.0
#define MARK_POLL_SECONDS 0.2

s3ckpt_status commit_put_catalog(void *user, const struct call *call)
{
    struct commit *commit = user;
    SCOPED(buffer_free) struct buffer bytes = {0};
    TRY(catalog_write(&commit->merge.catalog, &bytes, &commit->manifest.catalog, call->error));
    commit->catalog_sent = true;
    return store_put_bytes(commit->series->store,
                           key_catalog(commit->name, commit->save, commit->writer.nonce).text, bytes.data,
                           bytes.size, call);
}

/*
 * Chooses a generation above every manifest here, and above any that another save with objects here may yet
 * write. Such a save chose its generation in the same way, before this one had objects to count. Starting
 * from the timeline lets the later rewind win where two launches commit one step at the same moment.
 */
static int64_t next_generation(const struct folder *folder, int64_t timeline)
{
    const struct folder_object *head = folder_head(folder);
    int64_t generation = MAX(head ? head->id.generation : 0, MAX(timeline - 1, 0));
    const char *previous = head ? head->id.save : "";
    FOR_EACH (const struct folder_object, object, folder->objects) {
        if (object->kind != KEY_OBJECT || (head && strcmp(object->id.save, head->id.save) == 0))
            continue;
        generation += strcmp(object->id.save, previous) != 0;
        previous = object->id.save;
    }
    return generation;
}

static s3ckpt_status swept(s3ckpt_error *error)
{
    return fail(error, S3CKPT_IO_ERROR,
                "its objects were being deleted during the commit; give pruners a longer grace period");
}

static s3ckpt_status list_own_folder(struct commit *commit, const struct call *call)
{
    return folder_list(commit->series->store, commit->name, &commit->published.folder, call);
}

/* A checkpoint that needs nothing has nothing to fear. */
static s3ckpt_status look_at_needs(struct series *series, const need_list *needs, struct standing *standing,
                                   const struct call *call)
{
    *standing = (struct standing){.committed = true};
    return needs->count ? need_look_for_deleters(series, &needs->items[needs->count - 1], 0, standing, call)
                        : S3CKPT_OK;
}

struct base_look {
    struct commit *commit;
    struct standing standing;
};

static s3ckpt_status look_at_base(void *user, const struct call *call)
{
    struct base_look *look = user;
    return look_at_needs(look->commit->series, &look->commit->manifest.needs, &look->standing, call);
}

/* Lists the save's own folder, and meanwhile looks for deleters of what it needs. */
static s3ckpt_status look_around(struct commit *commit, struct standing *base, const struct call *call)
{
    struct base_look look = {commit, {.committed = true}};
    struct side_task side = {0};
    if (commit->manifest.needs.count)
        side_start(&side, commit->series->network, look_at_base, &look, call);
    s3ckpt_status status = side_finish(&side, list_own_folder(commit, call), call->error);
    *base = look.standing;
    return status;
}

static s3ckpt_status base_deleted(s3ckpt_error *error)
{
    return fail(
        error, S3CKPT_IO_ERROR,
        "a checkpoint that it builds on was deleted during the save, so the next will be written whole; "
        "give pruners a longer grace period");
}

static bool is_whole(const struct commit *commit)
{
    return folder_check(&commit->published.folder, &commit->manifest, &commit->merge.catalog, NULL) ==
           S3CKPT_OK;
}

/*
 * Two committers of one save would write one manifest key with two contents. Each lists after writing its own
 * catalog, so at least one sees the other's.
 */
static s3ckpt_status check_alone(const struct commit *commit, s3ckpt_error *error)
{
    const struct folder *folder = &commit->published.folder;
    struct key own = key_catalog(commit->name, commit->save, commit->writer.nonce);
    size_t before_nonce = (size_t)(strrchr(own.text, '-') - own.text);
    FOR_EACH (const struct folder_object, object, folder->objects)
        if (object->kind == KEY_OBJECT && strncmp(object->key, own.text, before_nonce) == 0 &&
            strcmp(object->key, own.text) != 0)
            return fail(error, S3CKPT_MISMATCH,
                        "this save is being committed twice; give each process its own rank, and use a "
                        "save's receipts only once");
    return S3CKPT_OK;
}

/* A deleter that has marked the base backs off when it sees the hold, unless it takes that for expired. */
static s3ckpt_status await_base(struct commit *commit, struct standing base, const struct call *call)
{
    double give_up = clock_now() + MARK_SECONDS;
    while (base.committed && base.marked && clock_now() < give_up) {
        TRY(cancel_sleep(call->cancel, MARK_POLL_SECONDS, call->error));
        TRY(look_at_needs(commit->series, &commit->manifest.needs, &base, call));
    }
    return base.committed && !base.marked ? S3CKPT_OK : base_deleted(call->error);
}

static s3ckpt_status check_before(struct commit *commit, const struct call *call)
{
    const struct folder *folder = &commit->published.folder;
    struct standing base;
    TRY(look_around(commit, &base, call));
    TRY(check_alone(commit, call->error));
    const struct folder_object *head = folder_head(folder);
    if (head)
        TRY(commit_may_replace(commit, &head->id, folder_is_pinned(folder), call->error));
    if (!base.committed)
        return base_deleted(call->error);
    TRY(await_base(commit, base, call));
    return is_whole(commit) && !folder_has(folder, commit->save, KEY_MARK) ? S3CKPT_OK : swept(call->error);
}

bool commit_landed(struct commit *commit)
{
    const struct call *call = BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL);
    const struct folder *folder = &commit->published.folder;
    const struct folder_object *head =
        list_own_folder(commit, call) == S3CKPT_OK ? folder_head(folder) : NULL;
    if (!head || strcmp(head->id.save, commit->save) != 0 || folder_has(folder, commit->save, KEY_MARK))
        return false;
    SCOPED(manifest_free) struct manifest manifest = {0};
    SCOPED(catalog_free) struct catalog catalog = {0};
    struct standing base;
    bool whole = !manifest_load(commit->series->store, commit->name, &head->id, &manifest, call) &&
                 !catalog_load(commit->series->store, commit->name, &manifest, &catalog, call) &&
                 !folder_check(folder, &manifest, &catalog, NULL) &&
                 !look_at_needs(commit->series, &manifest.needs, &base, call) && base.committed &&
                 !base.marked;
    commit->place.timeline = head->id.timeline;
    return whole;
}

static bool manifest_landed(const struct commit *commit)
{
    struct head head;
    return !series_head(commit->series, commit->name, &head, BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL)) &&
           strcmp(head.id.save, commit->save) == 0;
}

static s3ckpt_status put_manifest(struct commit *commit, const struct call *call)
{
    struct store *store = commit->series->store;
    const struct folder *folder = &commit->published.folder;
    commit->manifest.id.generation = next_generation(folder, commit->place.timeline);
    commit->manifest.committed_ms = store->ops->now_ms(store);
    struct buffer *text = &commit->published.manifest;
    struct key key = key_manifest(commit->name, &commit->manifest.id);
    TRY(manifest_write(&commit->manifest, text, call->error));
    TRY(cancel_check(call->cancel, call->error));

    struct traffic traffic = {0};
    commit->exposed = true;
    s3ckpt_status status = store_put_bytes(store, key.text, text->data, text->size,
                                           &(struct call){call->cancel, &traffic, call->error});
    traffic_add(call->traffic, &traffic);
    if (!status || manifest_landed(commit))
        return S3CKPT_OK;
    if (status == S3CKPT_DENIED && !traffic.retries)
        return status;
    /* A full store has given its answer, though a disk may have given it after the rename. */
    if (store_is_full(call->error) && !traffic.retries &&
        store->ops->load(store, key.text, 0, text, &(struct call){call->cancel, call->traffic, NULL}) ==
            S3CKPT_NOT_FOUND) {
        commit->exposed = false;
        return status;
    }
    call->error->status = S3CKPT_IN_DOUBT;
    error_prepend(call->error, "the manifest may still land: ");
    return S3CKPT_IN_DOUBT;
}

/*
 * A sweeper marks a save and then looks for its manifest. A commit writes the manifest and then looks for
 * marks, so at least one of the two sees the other. A mark does not tell what the sweeper saw, so the commit
 * waits for the mark to go, and then checks whether its objects are still there. The same goes for a deleter
 * of its base.
 */
static s3ckpt_status check_after(struct commit *commit, bool *unlisted, const struct call *call)
{
    struct store *store = commit->series->store;
    const struct folder *folder = &commit->published.folder;
    double give_up = clock_now() + MARK_SECONDS;
    for (;;) {
        struct standing base;
        *unlisted = look_around(commit, &base, call) != S3CKPT_OK;
        if (*unlisted)
            return S3CKPT_IN_DOUBT;
        const struct folder_object *head = folder_head(folder);
        if (head && commit_id_compare(&head->id, &commit->manifest.id) > 0)
            return fail_overtaken(commit, call->error);
        struct key key = key_manifest(commit->name, &commit->manifest.id);
        if (!is_whole(commit) || !folder_find(folder, key.text) || !base.committed) {
            store_remove_key(store, key.text, call);
            return base.committed ? swept(call->error) : base_deleted(call->error);
        }
        if (!folder_has(folder, commit->save, KEY_MARK) && !base.marked)
            return S3CKPT_OK;
        if (clock_now() > give_up || cancel_sleep(call->cancel, MARK_POLL_SECONDS, NULL) != S3CKPT_OK)
            break;
    }
    return fail(call->error, S3CKPT_IN_DOUBT,
                "a pruner has marked it, or what it needs, for deletion; give pruners a longer grace period");
}

/*
 * Only the listing after the manifest proves the commit, so it gets one last try, even in a cancelled save.
 */
static s3ckpt_status confirm(struct commit *commit, const struct call *call)
{
    bool unlisted;
    s3ckpt_status status = check_after(commit, &unlisted, call);
    if (!unlisted)
        return status;
    const struct call *last_try = BRIEF_CALL(TIDY_UP_SECONDS, NULL, call->traffic);
    if (check_after(commit, &unlisted, last_try) == S3CKPT_OK)
        return S3CKPT_OK;
    if (!unlisted)
        error_append(call->error, "; %s", last_try->error->message);
    error_prepend(call->error, "the manifest was written, but the checkpoint could not be confirmed: ");
    return call->error->status = S3CKPT_IN_DOUBT;
}

static void fill_manifest(struct commit *commit)
{
    struct manifest *manifest = &commit->manifest;
    *manifest = (struct manifest){.id.timeline = commit->place.timeline,
                                  .step = commit->step,
                                  .world_size = commit->world_size,
                                  .features = commit->merge.features,
                                  .bytes = commit->merge.bytes,
                                  .stored_bytes = commit->merge.stored_bytes,
                                  .upload_seconds = commit->upload_seconds,
                                  .catalog = manifest->catalog,
                                  .catalog_nonce = commit->writer.nonce,
                                  .policy = commit->series->policy,
                                  .metadata = commit->metadata};
    memcpy(manifest->name, commit->name, NAME_SIZE);
    memcpy(manifest->id.save, commit->save, SAVE_ID_SIZE);
    if (!commit->named)
        memcpy(manifest->name_template, commit->series->name_template, NAME_SIZE);
}

s3ckpt_status commit_publish(struct commit *commit, const struct call *call)
{
    if (!commit->catalog_sent)
        TRY(commit_put_catalog(commit, call));
    fill_manifest(commit);
    TRY(commit_list_needs(commit, call->error));
    TRY(check_before(commit, call));
    TRY(put_manifest(commit, call));

    struct side_task successor;
    s3ckpt_error unchecked;
    side_start(&successor, commit->series->network, commit_find_successor, commit, call);
    s3ckpt_status status = confirm(commit, call);
    if (status)
        side_abandon(&successor);
    else
        commit_report_place(commit, side_finish(&successor, S3CKPT_OK, &unchecked) ? &unchecked : NULL);
    return status;
}

void commit_end(struct commit *commit)
{
    free(commit->metadata);
    free(commit->bases.items);
    merge_free(&commit->merge);
    buffer_free(&commit->index);
    folder_free(&commit->published.folder);
    buffer_free(&commit->published.manifest);
}
