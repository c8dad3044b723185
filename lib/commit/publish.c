#include "commit/commit.h"

#include <stdlib.h>
#include <string.h>

#include "series/records.h"
#include "store/deletion.h"

/* A fresh commit waits this long for a deleter to take its mark away. */
#define MARK_SECONDS 30.0
#define MARK_POLL_SECONDS 0.2

struct publication {
    struct commit *commit;
    struct store *store;
    struct merge merge;
    struct manifest manifest;
    struct folder *folder; /* This is the latest listing. */
    struct buffer bytes;
    bool unlisted; /* The listing after the manifest has failed. */
};

static struct publication publication_of(struct commit *commit)
{
    return (struct publication){
        .commit = commit, .store = commit->series->store, .folder = &commit->published.folder};
}

static s3ckpt_status put_catalog(struct publication *p, const struct call *call)
{
    struct commit *commit = p->commit;
    TRY(catalog_write(&p->merge.catalog, &p->bytes, &p->manifest.catalog, call->error));
    commit->catalog_sent = true;
    return store_put_bytes(p->store, key_catalog(commit->name, commit->save, commit->writer.nonce).text,
                           p->bytes.data, p->bytes.size, call);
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
    for (size_t i = 0; i < folder->objects.count; i++) {
        const struct folder_object *object = &folder->objects.items[i];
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

static bool whole(const struct publication *p)
{
    return folder_check(p->folder, &p->manifest, &p->merge.catalog, NULL) == S3CKPT_OK;
}

/*
 * Two committers of one save would write one manifest key with two contents. Each lists after writing its own
 * catalog, so at least one sees the other's.
 */
static s3ckpt_status check_alone(const struct publication *p, s3ckpt_error *error)
{
    const struct commit *commit = p->commit;
    struct key own = key_catalog(commit->name, commit->save, commit->writer.nonce);
    size_t before_nonce = (size_t)(strrchr(own.text, '-') - own.text);
    for (size_t i = 0; i < p->folder->objects.count; i++) {
        const struct folder_object *object = &p->folder->objects.items[i];
        if (object->kind == KEY_OBJECT && strncmp(object->key, own.text, before_nonce) == 0 &&
            strcmp(object->key, own.text) != 0)
            return fail(error, S3CKPT_MISMATCH,
                        "this save is being committed twice; give each process its own rank, and use a "
                        "save's receipts only once");
    }
    return S3CKPT_OK;
}

static s3ckpt_status check_before(struct publication *p, const struct call *call)
{
    const struct commit *commit = p->commit;
    TRY(folder_list(p->store, commit->name, p->folder, call));
    TRY(check_alone(p, call->error));
    const struct folder_object *head = folder_head(p->folder);
    if (head)
        TRY(commit_may_replace(commit, &head->id, folder_is_pinned(p->folder), call->error));
    return whole(p) && !folder_has(p->folder, commit->save, KEY_MARK) ? S3CKPT_OK : swept(call->error);
}

static s3ckpt_status check_landed(struct publication *p, const struct call *call)
{
    struct commit *commit = p->commit;
    TRY(folder_list(p->store, commit->name, p->folder, call));
    const struct folder_object *head = folder_head(p->folder);
    if (!head || strcmp(head->id.save, commit->save) != 0 || folder_has(p->folder, commit->save, KEY_MARK))
        return S3CKPT_IN_DOUBT;
    TRY(manifest_load(p->store, commit->name, &head->id, &p->manifest, call));
    TRY(catalog_load(p->store, commit->name, &p->manifest, &p->merge.catalog, call));
    commit->place.timeline = head->id.timeline;
    return whole(p) ? S3CKPT_OK : S3CKPT_IN_DOUBT;
}

bool commit_landed(struct commit *commit)
{
    struct publication publication = publication_of(commit);
    s3ckpt_status status = check_landed(&publication, BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL));
    manifest_free(&publication.manifest);
    catalog_free(&publication.merge.catalog);
    return !status;
}

static bool manifest_landed(const struct commit *commit)
{
    struct head head;
    return !series_head(commit->series, commit->name, &head, BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL)) &&
           strcmp(head.id.save, commit->save) == 0;
}

static s3ckpt_status put_manifest(struct publication *p, const struct call *call)
{
    struct commit *commit = p->commit;
    p->manifest.id.generation = next_generation(p->folder, commit->place.timeline);
    p->manifest.committed_ms = p->store->ops->now_ms(p->store);
    struct buffer *text = &commit->published.manifest;
    struct key key = key_manifest(commit->name, &p->manifest.id);
    TRY(manifest_write(&p->manifest, text, call->error));
    TRY(cancel_check(call->cancel, call->error));

    struct traffic traffic = {0};
    commit->exposed = true;
    s3ckpt_status status = store_put_bytes(p->store, key.text, text->data, text->size,
                                           &(struct call){call->cancel, &traffic, call->error});
    traffic_add(call->traffic, &traffic);
    if (!status || manifest_landed(commit))
        return S3CKPT_OK;
    if (status == S3CKPT_DENIED && !traffic.retries)
        return status;
    /* A full store has given its answer, though a disk may have given it after the rename. */
    if (store_is_full(call->error) && !traffic.retries &&
        p->store->ops->load(p->store, key.text, 0, &p->bytes,
                            &(struct call){call->cancel, call->traffic, NULL}) == S3CKPT_NOT_FOUND) {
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
 * waits for the mark to go, and then checks whether its objects are still there.
 */
static s3ckpt_status check_after(struct publication *p, const struct call *call)
{
    struct commit *commit = p->commit;
    double give_up = clock_now() + MARK_SECONDS;
    for (;;) {
        p->unlisted = folder_list(p->store, commit->name, p->folder, call) != S3CKPT_OK;
        if (p->unlisted)
            return S3CKPT_IN_DOUBT;
        const struct folder_object *head = folder_head(p->folder);
        if (head && commit_id_compare(&head->id, &p->manifest.id) > 0)
            return fail_overtaken(commit, call->error);
        struct key key = key_manifest(commit->name, &p->manifest.id);
        if (!whole(p) || !folder_find(p->folder, key.text)) {
            store_remove_key(p->store, key.text, call);
            return swept(call->error);
        }
        if (!folder_has(p->folder, commit->save, KEY_MARK))
            return S3CKPT_OK;
        if (clock_now() > give_up || cancel_sleep(call->cancel, MARK_POLL_SECONDS, NULL) != S3CKPT_OK)
            break;
    }
    return fail(call->error, S3CKPT_IN_DOUBT,
                "a pruner has marked it for deletion; give pruners a longer grace period");
}

/*
 * Only the listing after the manifest proves the commit, so it gets one last try, even in a cancelled save.
 */
static s3ckpt_status confirm(struct publication *p, const struct call *call)
{
    s3ckpt_status status = check_after(p, call);
    if (!p->unlisted)
        return status;
    const struct call *last_try = BRIEF_CALL(TIDY_UP_SECONDS, NULL, call->traffic);
    if (check_after(p, last_try) == S3CKPT_OK)
        return S3CKPT_OK;
    if (!p->unlisted)
        error_append(call->error, "; %s", last_try->error->message);
    error_prepend(call->error, "the manifest was written, but the checkpoint could not be confirmed: ");
    return call->error->status = S3CKPT_IN_DOUBT;
}

static s3ckpt_status publish(struct publication *p, const struct receipt *receipts, size_t count,
                             const struct call *call)
{
    struct commit *commit = p->commit;
    struct manifest *manifest = &p->manifest;
    TRY(commit_gather(commit, receipts, count, &p->merge, call));
    *manifest = (struct manifest){.id.timeline = commit->place.timeline,
                                  .step = commit->step,
                                  .world_size = commit->world_size,
                                  .features = p->merge.features,
                                  .bytes = p->merge.bytes,
                                  .stored_bytes = p->merge.stored_bytes,
                                  .upload_seconds = commit->upload_seconds,
                                  .catalog_nonce = commit->writer.nonce,
                                  .metadata = commit->metadata};
    memcpy(manifest->name, commit->name, NAME_SIZE);
    memcpy(manifest->id.save, commit->save, SAVE_ID_SIZE);
    if (!commit->named)
        memcpy(manifest->name_template, commit->series->name_template, NAME_SIZE);
    TRY(put_catalog(p, call));
    TRY(check_before(p, call));
    TRY(put_manifest(p, call));
    TRY(confirm(p, call));
    commit_report_place(commit, call);
    return S3CKPT_OK;
}

s3ckpt_status commit_publish(struct commit *commit, const struct receipt *receipts, size_t count,
                             const struct call *call)
{
    struct publication publication = publication_of(commit);
    s3ckpt_status status = publish(&publication, receipts, count, call);
    merge_free(&publication.merge);
    buffer_free(&publication.bytes);
    return status;
}

void commit_end(struct commit *commit)
{
    free(commit->metadata);
    buffer_free(&commit->index);
    folder_free(&commit->published.folder);
    buffer_free(&commit->published.manifest);
}
