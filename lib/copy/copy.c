/*
 * A copy sends a checkpoint's objects, reads them back, and only then writes the manifest. Its save id was
 * not made for the destination, so no sweep takes it for a dead save meanwhile, however long it is
 * interrupted.
 */
#include <string.h>

#include "copy/send.h"
#include "format/limits.h"
#include "root.h"
#include "series/needs.h"
#include "store/deletion.h"

struct copy {
    s3ckpt_checkpoint *source;
    s3ckpt_root *root; /* This is the destination. */
    struct store *store;
    const char *name;
    s3ckpt_copy_options options;
    s3ckpt_copied copied;
    struct copy_plan plan;
    struct folder folder; /* This is the latest listing at the destination. */
    struct key hold;      /* It keeps pruners from the bases. It is empty if none was written. */
    bool pinned;          /* The source was pinned when the copy began. */
    bool suspects;
};

static s3ckpt_status list_folder(struct copy *copy, const struct call *call)
{
    return folder_list(copy->store, copy->name, &copy->folder, call);
}

static bool has_head(const struct copy *copy, const struct commit_id *id)
{
    const struct folder_object *head = folder_head(&copy->folder);
    return head && commit_id_compare(&head->id, id) == 0;
}

/* Fails with S3CKPT_NOT_FOUND unless the destination holds all that the source needs, and no deleter has
 * come. */
static s3ckpt_status check_needs(struct copy *copy, const struct call *call)
{
    struct series *series = &copy->root->series;
    const need_list *needs = &copy->source->manifest.needs;
    struct standing standings[LIMIT_BASES], last;
    TRY(need_look_for_deleters(series, &needs->items[needs->count - 1], 0, &last, call));
    TRY(needs_list(series, needs->items, needs->count, 0, standings, call));
    for (size_t i = 0; i < needs->count; i++) {
        if (need_check(series, &needs->items[i], &standings[i], call->error) != S3CKPT_OK)
            return call->error->status = S3CKPT_NOT_FOUND;
        if (!standings[i].committed || standings[i].marked || !last.committed || last.marked)
            return fail(call->error, S3CKPT_NOT_FOUND, "it needs data from %s, which is being deleted there",
                        needs->items[i].name);
    }
    return S3CKPT_OK;
}

/* As with a save, the hold is written first, so of this copy and a deleter at least one sees the other. */
static s3ckpt_status hold_needs(struct copy *copy, bool *held, const struct call *call)
{
    const struct manifest *manifest = &copy->source->manifest;
    const struct need *last = &manifest->needs.items[manifest->needs.count - 1];
    copy->hold = key_hold(last->name, last->save, manifest->id.save);
    TRY(store_put_bytes(copy->store, copy->hold.text, "", 0, call));
    s3ckpt_status status = check_needs(copy, call);
    *held = status == S3CKPT_OK;
    return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
}

static s3ckpt_status make_plan(struct copy *copy, const struct call *call)
{
    const struct manifest *manifest = &copy->source->manifest;
    struct commit_id alone = copy_id_alone(copy->source);
    bool exact = !manifest->needs.count || has_head(copy, &manifest->id);
    if (!exact && copy->options.keep_needs && !folder_head(&copy->folder) &&
        !folder_has(&copy->folder, alone.save, KEY_OBJECT))
        TRY(hold_needs(copy, &exact, call));
    copy->copied.made_to_stand_alone = !exact;
    s3ckpt_status status = exact ? copy_plan_exact(&copy->plan, copy->source, call)
                                 : copy_plan_alone(&copy->plan, copy->source, call);
    return checkpoint_explain(copy->source, status, call);
}

/* Judges the latest listing: the name must be free or ours, and no deleter may be at work on our save. */
static s3ckpt_status check_name(const struct copy *copy, s3ckpt_error *error)
{
    if (folder_head(&copy->folder) && !has_head(copy, &copy->plan.id))
        return fail(error, S3CKPT_EXISTS, "another checkpoint has that name there; `s3ckpt rm` deletes it");
    if (folder_has(&copy->folder, copy->plan.id.save, KEY_MARK))
        return fail(
            error, S3CKPT_IO_ERROR,
            "an earlier copy of it is being deleted there; let `s3ckpt prune` or `s3ckpt rm` finish that, "
            "and copy it again");
    return S3CKPT_OK;
}

static s3ckpt_status check_whole(struct copy *copy, const struct call *call)
{
    TRY(check_name(copy, call->error));
    FOR_EACH (const struct outgoing_object, object, copy->plan.objects)
        TRY(folder_expect(&copy->folder, object->key.text, object->size, call->error));
    if (copy->plan.needs.count && check_needs(copy, call) != S3CKPT_OK)
        return call->error->status == S3CKPT_NOT_FOUND ? call->error->status = S3CKPT_DAMAGED
                                                       : call->error->status;
    return S3CKPT_OK;
}

static void suspect(void *user, const char *key, const char *entry, const char *problem)
{
    struct copy *copy = user;
    (void)entry;
    (void)problem;
    FOR_EACH (struct outgoing_object, object, copy->plan.objects)
        if (strcmp(object->key.text, key) == 0)
            object->suspect = copy->suspects = true;
}

static s3ckpt_status verify(struct copy *copy, const struct call *call)
{
    s3ckpt_checkpoint *arrived;
    FOR_EACH (struct outgoing_object, object, copy->plan.objects)
        object->suspect = false;
    s3ckpt_status status =
        checkpoint_load_uncommitted(&arrived, copy->root, copy->name, &copy->plan.manifest, call);
    if (status == S3CKPT_DAMAGED)
        suspect(copy, call->error->key, NULL, NULL);
    TRY(status);
    status = s3ckpt_checkpoint_verify(arrived, copy->options.quick, suspect, copy, call->error);
    s3ckpt_checkpoint_close(arrived);
    return status;
}

static s3ckpt_status send_and_verify(struct copy *copy, const struct call *call)
{
    struct copy_route route = {copy->source->series->store, copy->store, &copy->root->engine, &copy->options,
                               &copy->copied};
    copy->copied.streamed_bytes = copy->copied.server_bytes = copy->copied.resumed_bytes = 0;
    s3ckpt_status status = send_objects(&route, &copy->plan.objects, &copy->folder, call);
    /* Only the source can lack an object, or hold too short a one. */
    TRY(checkpoint_explain(copy->source, status, call));
    TRY(list_folder(copy, call));
    return verify(copy, call);
}

/* Bytes may have been damaged on their way, now or in an earlier attempt, so such objects go once more. */
static s3ckpt_status deliver(struct copy *copy, const struct call *call)
{
    s3ckpt_status status = send_and_verify(copy, call);
    if (status != S3CKPT_DAMAGED || !copy->suspects)
        return status;
    log_print(&copy->root->engine.log, S3CKPT_LOG_WARNING, "copying again what failed its check: %s",
              call->error->message);
    status = send_and_verify(copy, call);
    if (status == S3CKPT_DAMAGED)
        error_append(call->error, "; it arrived so twice, so check the source with `s3ckpt verify`");
    return status;
}

/* Looks for the source's pin and flag. A quick copy would turn known damage into a checkpoint that counts as
 * whole. */
static s3ckpt_status look_at_source(struct copy *copy, const struct call *call)
{
    SCOPED(folder_free) struct folder top = {0};
    TRY(folder_list_top(copy->source->series->store, copy->name, &top, call));
    copy->pinned = folder_is_pinned(&top);
    if (folder_has(&top, copy->source->manifest.id.save, KEY_FLAG))
        copy->options.quick = false;
    return S3CKPT_OK;
}

/* As in a save's commit, only the listing after the manifest shows that no deleter took the objects. */
static s3ckpt_status commit(struct copy *copy, const struct call *call)
{
    const struct buffer *manifest = &copy->plan.manifest;
    TRY(list_folder(copy, call));
    TRY(check_whole(copy, call));
    if (copy->pinned)
        TRY(store_put_bytes(copy->store, key_pin(copy->name).text, "", 0, call));
    struct key key = key_manifest(copy->name, &copy->plan.id);
    s3ckpt_status status = store_put_bytes(copy->store, key.text, manifest->data, manifest->size, call);
    if (!status)
        status = list_folder(copy, call);
    if (!status)
        status = check_whole(copy, call);
    if (!status && !has_head(copy, &copy->plan.id))
        status = fail(call->error, S3CKPT_IO_ERROR, "its manifest was deleted at once");
    if (status == S3CKPT_DAMAGED &&
        store_remove_key(copy->store, key.text, BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL)) == S3CKPT_OK) {
        error_prepend(call->error, "it was being deleted during the commit, so copy it again: ");
        return call->error->status = S3CKPT_IO_ERROR;
    }
    if (!status || status == S3CKPT_EXISTS || status == S3CKPT_DENIED)
        return status;
    error_prepend(call->error, "it may or may not be committed, which copying it again settles: ");
    return call->error->status = S3CKPT_IN_DOUBT;
}

static s3ckpt_status check_earlier_copy(struct copy *copy, const struct call *call)
{
    s3ckpt_status status = folder_has(&copy->folder, copy->plan.id.save, KEY_FLAG)
                               ? fail(call->error, S3CKPT_DAMAGED, "a reader found damage in it")
                               : check_whole(copy, call);
    if (status == S3CKPT_DAMAGED)
        error_prepend(call->error,
                      "it is there, but damaged, so delete it with `s3ckpt rm` and copy it again: ");
    return status;
}

/* The source may have been pinned since the earlier copy. */
static s3ckpt_status pin_earlier_copy(struct copy *copy, const struct call *call)
{
    return copy->pinned && !folder_is_pinned(&copy->folder)
               ? s3ckpt_pin(copy->root, S3CKPT_NO_STEP, copy->name, call->error)
               : S3CKPT_OK;
}

static s3ckpt_status run(struct copy *copy, const struct call *call)
{
    TRY(list_folder(copy, call));
    TRY(make_plan(copy, call));
    TRY(check_name(copy, call->error));
    TRY(look_at_source(copy, call));
    copy->copied.skipped = has_head(copy, &copy->plan.id);
    if (copy->copied.skipped) {
        TRY(check_earlier_copy(copy, call));
        return pin_earlier_copy(copy, call);
    }
    TRY(deliver(copy, call));
    return commit(copy, call);
}

s3ckpt_status s3ckpt_copy(s3ckpt_checkpoint *checkpoint, s3ckpt_root *destination,
                          const s3ckpt_copy_options *options, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call;
    TRY(checkpoint_enter(checkpoint, &cancel, &call, error));
    TRY(root_enter(destination, &cancel, error));
    struct copy copy = {.source = checkpoint,
                        .root = destination,
                        .store = destination->series.store,
                        .name = checkpoint->name};
    TRY(options_copy(&copy.options, sizeof copy.options, options, "s3ckpt_copy_options", error));

    s3ckpt_error detail;
    call.error = &detail;
    s3ckpt_status status = run(&copy, &call);
    /* While the outcome is unknown the hold must stay, and a pruner deletes it once it has expired. */
    if (copy.hold.text[0] && status != S3CKPT_IN_DOUBT)
        store_remove_key(copy.store, copy.hold.text, BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL));
    copy_plan_free(&copy.plan);
    folder_free(&copy.folder);
    if (status) {
        error_prepend(&detail, "copy of %s to %s failed: ", copy.name, copy.store->url);
        return error_copy(error, &detail);
    }
    if (copy.options.copied)
        copy.options.copied(copy.options.user, &copy.copied);
    return S3CKPT_OK;
}
