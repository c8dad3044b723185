#include "restore/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "restore/fetch.h"
#include "root.h"
#include "series/choose.h"
#include "series/damage.h"
#include "series/records.h"

s3ckpt_root *checkpoint_root(const s3ckpt_checkpoint *checkpoint)
{
    return checkpoint->root;
}

s3ckpt_status checkpoint_enter(s3ckpt_checkpoint *checkpoint, struct cancel *cancel, struct call *call,
                               s3ckpt_error *error)
{
    if (!checkpoint)
        return fail(error, S3CKPT_INVALID, "the checkpoint is NULL");
    *call = (struct call){cancel, &checkpoint->traffic, error};
    return root_enter(checkpoint->root, cancel, error);
}

s3ckpt_status checkpoint_explain(const s3ckpt_checkpoint *checkpoint, s3ckpt_status status,
                                 const struct call *call)
{
    if (checkpoint->uncommitted)
        return status;
    /* Damage that is met before the catalog is loaded needs no flag, since a prune finds it by itself. */
    if (status == S3CKPT_DAMAGED && checkpoint->indexes)
        damage_flag(checkpoint->series, checkpoint->name, &checkpoint->manifest, &checkpoint->catalog, call);
    if (status != S3CKPT_NOT_FOUND)
        return status;
    s3ckpt_error error;
    struct head head;
    status = series_head(checkpoint->series, checkpoint->name, &head,
                         &(struct call){call->cancel, call->traffic, &error});
    if (status == S3CKPT_NOT_FOUND || (!status && commit_id_compare(&head.id, &checkpoint->manifest.id) != 0))
        return fail(call->error, S3CKPT_PRUNED,
                    "%s/%s was pruned while reading; pin it first, or read the latest checkpoint",
                    checkpoint->series->store->url, checkpoint->name);
    if (status)
        return error_copy(call->error, &error);
    error_prepend(call->error,
                  "%s/%s is damaged, since an object is missing: ", checkpoint->series->store->url,
                  checkpoint->name);
    FOR_EACH (const struct need, need, checkpoint->manifest.needs)
        error_append(call->error, "%s%s",
                     need == checkpoint->manifest.needs.items
                         ? "; it is incremental, and needs the folders of "
                         : ", ",
                     need->name);
    if (call->error)
        call->error->status = S3CKPT_DAMAGED;
    return S3CKPT_DAMAGED;
}

s3ckpt_status checkpoint_prepare(s3ckpt_checkpoint *checkpoint, prepare_callback *prepare, void *user,
                                 s3ckpt_state **state, s3ckpt_error *error)
{
    if (s3ckpt_state_new(state) != S3CKPT_OK)
        return fail_memory(error);
    error_set(error, S3CKPT_INVALID, "the prepare callback failed");
    watchdog_enter(&checkpoint->engine->watchdog, WATCHED_PREPARE_CALLBACK);
    s3ckpt_status status = prepare(user, checkpoint, *state, error);
    watchdog_leave(&checkpoint->engine->watchdog, WATCHED_PREPARE_CALLBACK);
    return status;
}

s3ckpt_report checkpoint_report(const s3ckpt_checkpoint *checkpoint)
{
    uint64_t metadata = checkpoint->manifest.catalog.size;
    for (size_t i = 0; i < checkpoint->catalog.writers.count; i++)
        metadata += checkpoint->indexes[i].fetched_bytes;
    return (s3ckpt_report){
        .name = checkpoint->name,
        .step = checkpoint->manifest.step,
        .bytes = checkpoint->bytes,
        .stored_bytes = checkpoint->stored_bytes,
        .metadata_bytes = metadata,
        .requests = checkpoint->traffic.requests,
        .retries = checkpoint->traffic.retries,
        .copy_seconds = (double)checkpoint->copy_micros * 1e-6,
        .warnings = "",
        .receipt = "",
        .limited_by = "",
        .advice = "",
    };
}

static void describe_form(s3ckpt_entry *entry, const struct form *form)
{
    entry->kind = form->kind;
    entry->dtype = form->dtype;
    entry->ndim = form->ndim;
    memcpy(entry->shape, form->shape, sizeof entry->shape);
    entry->bytes = form_bytes(form);
}

/* Callers size their buffers by the entries, so each has the length of the copy that this rank would read. */
static s3ckpt_status describe_own_lengths(s3ckpt_checkpoint *checkpoint, const struct call *call)
{
    const s3ckpt_options *options = checkpoint->engine->options;
    if (options->world_size != checkpoint->manifest.world_size)
        return S3CKPT_OK;
    SCOPED(array_free) ARRAY(struct record_want) wants = {0};
    for (size_t i = 0; i < checkpoint->catalog.entries.count; i++) {
        const s3ckpt_entry *entry = &checkpoint->entries[i];
        if (entry->differs && entry->kind != S3CKPT_KIND_TENSOR &&
            !array_push(&wants, (struct record_want){(size_t)options->rank, entry->name}))
            return fail_memory(call->error);
    }
    TRY(checkpoint_fetch_records(checkpoint, wants.items, wants.count, call));
    FOR_EACH (const struct record_want, want, wants) {
        const struct catalog_entry *listed = catalog_find(&checkpoint->catalog, want->name);
        struct record record;
        bool held;
        TRY(checkpoint_own_record(checkpoint, listed, want->writer, &record, &held, call->error));
        if (held)
            describe_form(&checkpoint->entries[listed - checkpoint->catalog.entries.items], &record.form);
    }
    return S3CKPT_OK;
}

static s3ckpt_status load_catalog(s3ckpt_checkpoint *checkpoint, const struct call *call)
{
    const struct catalog *catalog = &checkpoint->catalog;
    TRY(catalog_load(checkpoint->reader, checkpoint->name, &checkpoint->manifest, &checkpoint->catalog,
                     call));
    checkpoint->info = manifest_info(&checkpoint->manifest);
    checkpoint->entries = allocate(catalog->entries.count, sizeof *checkpoint->entries);
    checkpoint->indexes = calloc(catalog->writers.count, sizeof *checkpoint->indexes);
    checkpoint->warned = allocate(catalog->entries.count, sizeof *checkpoint->warned);
    if (!checkpoint->entries || !checkpoint->indexes || !checkpoint->warned)
        return fail_memory(call->error);
    for (size_t i = 0; i < catalog->entries.count; i++) {
        const struct catalog_entry *listed = &catalog->entries.items[i];
        checkpoint->entries[i] = (s3ckpt_entry){.name = listed->name,
                                                .per_rank = listed->per_rank,
                                                .stored_bytes = listed->stored_bytes,
                                                .boxes = catalog->layouts.items[listed->layout].box_count,
                                                .differs = listed->difference == DIFFERENCE_KEPT,
                                                .one_of_differing = listed->difference == DIFFERENCE_DROPPED};
        describe_form(&checkpoint->entries[i], &listed->form);
    }
    return describe_own_lengths(checkpoint, call);
}

static s3ckpt_checkpoint *checkpoint_new(s3ckpt_root *root, const char *name)
{
    s3ckpt_checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint)
        return NULL;
    checkpoint->reader = root->series.store;
    checkpoint->root = root;
    checkpoint->engine = &root->engine;
    checkpoint->series = &root->series;
    checkpoint->process = root->engine.process;
    text_print(checkpoint->name, NAME_SIZE, "%s", name);
    return checkpoint;
}

/* `status` tells whether the manifest could be read. */
static s3ckpt_status finish_loading(s3ckpt_checkpoint **checkpoint, s3ckpt_status status,
                                    const struct call *call)
{
    status = checkpoint_explain(*checkpoint, status ? status : load_catalog(*checkpoint, call), call);
    if (status) {
        s3ckpt_checkpoint_close(*checkpoint);
        *checkpoint = NULL;
    }
    return status;
}

s3ckpt_status checkpoint_load(s3ckpt_checkpoint **out, s3ckpt_root *root, const struct head *head,
                              struct read_ahead *ahead, const struct call *call)
{
    s3ckpt_checkpoint *checkpoint = *out = checkpoint_new(root, head->name);
    if (!checkpoint) {
        read_ahead_free(ahead);
        return fail_memory(call->error);
    }
    checkpoint->ahead = ahead;
    if (ahead)
        checkpoint->reader = read_ahead_finish(ahead, &checkpoint->traffic);
    struct call counted = {call->cancel, &checkpoint->traffic, call->error};
    s3ckpt_status status =
        manifest_load(checkpoint->reader, head->name, &head->id, &checkpoint->manifest, &counted);
    checkpoint->manifest.id = head->id;
    return finish_loading(out, status, &counted);
}

s3ckpt_status checkpoint_load_uncommitted(s3ckpt_checkpoint **out, s3ckpt_root *root, const char *name,
                                          const struct buffer *manifest, const struct call *call)
{
    s3ckpt_checkpoint *checkpoint = *out = checkpoint_new(root, name);
    if (!checkpoint)
        return fail_memory(call->error);
    checkpoint->uncommitted = true;
    return finish_loading(
        out, manifest_parse(manifest->data, manifest->size, &checkpoint->manifest, call->error), call);
}

s3ckpt_status s3ckpt_checkpoint_open(s3ckpt_checkpoint **checkpoint, s3ckpt_root *root, int64_t step,
                                     const char *name, s3ckpt_error *error)
{
    struct cancel cancel;
    *checkpoint = NULL;
    TRY(root_enter(root, &cancel, error));
    struct call call = {.cancel = &cancel, .error = error};
    struct head head;
    TRY(choose_first(&root->series, step, name, NULL, &head, &call));
    return checkpoint_load(checkpoint, root, &head, NULL, &call);
}

void s3ckpt_checkpoint_close(s3ckpt_checkpoint *checkpoint)
{
    if (!checkpoint || checkpoint->process != process_identity())
        return;
    for (size_t i = 0; checkpoint->indexes && i < checkpoint->catalog.writers.count; i++)
        index_unload(&checkpoint->indexes[i]);
    read_ahead_free(checkpoint->ahead);
    buffer_free(&checkpoint->warnings);
    free(checkpoint->indexes);
    free(checkpoint->entries);
    free(checkpoint->warned);
    catalog_free(&checkpoint->catalog);
    manifest_free(&checkpoint->manifest);
    free(checkpoint);
}

const s3ckpt_info *s3ckpt_checkpoint_info(const s3ckpt_checkpoint *checkpoint)
{
    return &checkpoint->info;
}

size_t s3ckpt_checkpoint_count(const s3ckpt_checkpoint *checkpoint)
{
    return checkpoint->catalog.entries.count;
}

const s3ckpt_entry *s3ckpt_checkpoint_entry(const s3ckpt_checkpoint *checkpoint, size_t index)
{
    return index < checkpoint->catalog.entries.count ? &checkpoint->entries[index] : NULL;
}

const s3ckpt_entry *s3ckpt_checkpoint_find(const s3ckpt_checkpoint *checkpoint, const char *name)
{
    const struct catalog_entry *listed = catalog_find(&checkpoint->catalog, name);
    return listed ? &checkpoint->entries[listed - checkpoint->catalog.entries.items] : NULL;
}

bool checkpoint_writer_of(const s3ckpt_checkpoint *checkpoint, const struct catalog_entry *entry, int rank,
                          size_t *writer)
{
    if (!entry->per_rank) {
        *writer = (size_t)rank;
        return entry->difference == DIFFERENCE_KEPT && rank >= 0 && rank < checkpoint->manifest.world_size;
    }
    for (struct layout_cursor boxes = catalog_boxes(&checkpoint->catalog, entry); layout_next(&boxes);) {
        *writer = (size_t)boxes.at.writer;
        if (checkpoint->catalog.writers.items[*writer].id.rank == (uint32_t)rank)
            return true;
    }
    return false;
}

s3ckpt_status s3ckpt_checkpoint_read(s3ckpt_checkpoint *checkpoint, const s3ckpt_state *state, void *stream,
                                     s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call;
    SCOPED(read_plan_free) struct read_plan plan = {0};
    TRY(checkpoint_enter(checkpoint, &cancel, &call, error));
    TRY(read_plan_make(&plan, checkpoint, state, &call));
    /* A read into a GPU needs staging blocks, which saves in flight may hold. */
    if (plan.devices)
        TRY(root_await_saves(checkpoint->root, &cancel, error));
    return fetch_state(checkpoint, &plan, stream, &call);
}

s3ckpt_status s3ckpt_checkpoint_find_rank(s3ckpt_checkpoint *checkpoint, const char *name, int rank,
                                          const s3ckpt_entry **entry, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call;
    *entry = NULL;
    TRY(checkpoint_enter(checkpoint, &cancel, &call, error));
    const struct catalog_entry *listed = catalog_find(&checkpoint->catalog, name);
    struct record_want want = {.name = name};
    if (!listed || !checkpoint_writer_of(checkpoint, listed, rank, &want.writer))
        return S3CKPT_OK;
    struct record record;
    bool held;
    TRY(checkpoint_explain(checkpoint, checkpoint_fetch_records(checkpoint, &want, 1, &call), &call));
    TRY(checkpoint_own_record(checkpoint, listed, want.writer, &record, &held, error));
    if (!held)
        return S3CKPT_OK;
    checkpoint->rank_entry = *s3ckpt_checkpoint_find(checkpoint, name);
    describe_form(&checkpoint->rank_entry, &record.form);
    *entry = &checkpoint->rank_entry;
    return S3CKPT_OK;
}

void s3ckpt_checkpoint_boxes(const s3ckpt_checkpoint *checkpoint, const s3ckpt_entry *entry,
                             void (*visit)(void *user, int rank, const int64_t *offset,
                                           const int64_t *extent),
                             void *user)
{
    const struct catalog_entry *listed = catalog_find(&checkpoint->catalog, entry->name);
    if (!listed)
        return;
    for (struct layout_cursor boxes = catalog_boxes(&checkpoint->catalog, listed); layout_next(&boxes);)
        visit(user, (int)checkpoint->catalog.writers.items[boxes.at.writer].id.rank,
              listed->per_rank ? NULL : boxes.at.box.offset, listed->per_rank ? NULL : boxes.at.box.extent);
}
