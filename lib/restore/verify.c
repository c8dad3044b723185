#include "base/table.h"
#include "format/limits.h"
#include "restore/cover.h"
#include "restore/fetch.h"
#include "series/damage.h"
#include "series/folder.h"

/* This many indexes are in memory at a time. */
enum { WINDOW = 64 };

struct verify {
    s3ckpt_checkpoint *checkpoint;
    bool quick;
    void (*report)(void *user, const char *key, const char *entry, const char *problem);
    void *user;
    struct folder folder;
    struct folder needed[LIMIT_BASES]; /* These are the folders of its needs. */
    bool lacks_need;
    struct fetch_progress progress;
    size_t faults;
    struct table reported;
    s3ckpt_error first_fault;

    /* These describe the writers that are being checked now. */
    size_t first, count;
    bool unreadable[WINDOW];
    struct read_plan plan;
};

static void fault(struct verify *verify, const char *key, const char *entry, const char *problem)
{
    if (!verify->faults++) {
        error_set(&verify->first_fault, S3CKPT_DAMAGED, "%s/%s is damaged: %s: %s",
                  verify->checkpoint->series->store->url, verify->checkpoint->name, key, problem);
        text_print(verify->first_fault.key, sizeof verify->first_fault.key, "%s", key);
    }
    if (verify->report)
        verify->report(verify->user, key, entry, problem);
}

/* Returns what is wrong with an object's presence or size, or NULL if nothing is. */
static const char *absence(const struct verify *verify, const char *key, uint64_t size)
{
    const struct folder_object *object = folder_find(&verify->folder, key);
    for (size_t i = 0; !object && i < verify->checkpoint->manifest.needs.count; i++)
        object = folder_find(&verify->needed[i], key);
    return !object ? "missing" : object->size != size ? "wrong size" : NULL;
}

static const char *data_absence(const struct verify *verify, size_t writer, uint32_t object, struct key *key)
{
    const s3ckpt_checkpoint *checkpoint = verify->checkpoint;
    const struct catalog_writer *listed = &checkpoint->catalog.writers.items[writer];
    *key = key_data(checkpoint->name, checkpoint->manifest.id.save, listed->id, object);
    if (object >= listed->object_count)
        return "not in the catalog";
    return absence(verify, key->text, checkpoint->catalog.object_sizes.items[listed->first_object + object]);
}

static const char *layer_absence(const struct verify *verify, size_t writer, const struct layer *layer,
                                 struct key *key)
{
    if (!layer->base)
        return data_absence(verify, writer, layer->object, key);
    const struct index_base *base = &verify->checkpoint->indexes[writer].head.bases.items[layer->base - 1];
    *key = key_data(base->name, base->save, base->writer, layer->object);
    return absence(verify, key->text, base->object_sizes[layer->object]);
}

/* A quick check reads an index only to name the entries in a missing object. */
static bool needs_index(const struct verify *verify, size_t writer)
{
    struct key key;
    bool needed = !verify->quick || verify->lacks_need;
    for (uint32_t i = 0; !needed && i < verify->checkpoint->catalog.writers.items[writer].object_count; i++)
        needed = data_absence(verify, writer, i, &key) != NULL;
    return needed;
}

static s3ckpt_status load_index(void *user, size_t turn, const struct call *call)
{
    struct verify *verify = user;
    size_t writer = verify->first + turn;
    struct loaded_index *index = &verify->checkpoint->indexes[writer];
    struct index_source source = checkpoint_index_source(verify->checkpoint, writer);
    index_unload(index);
    verify->unreadable[turn] = absence(verify, source.key.text, source.size) != NULL;
    if (verify->unreadable[turn] || !needs_index(verify, writer))
        return S3CKPT_OK;
    s3ckpt_status status = index_load(index, &source, true, call);
    verify->unreadable[turn] = status == S3CKPT_DAMAGED;
    return status == S3CKPT_DAMAGED ? S3CKPT_OK : status;
}

static void report_index(struct verify *verify, size_t writer)
{
    const struct catalog *catalog = &verify->checkpoint->catalog;
    struct index_source source = checkpoint_index_source(verify->checkpoint, writer);
    struct key key = source.key;
    const char *problem = absence(verify, key.text, source.size);
    size_t before = verify->faults;
    problem = problem ? problem : "fails its check";
    for (size_t i = 0; i < catalog->entries.count; i++) {
        bool held = false;
        for (struct layout_cursor boxes = catalog_boxes(catalog, &catalog->entries.items[i]);
             !held && layout_next(&boxes);)
            held = (size_t)boxes.at.writer == writer;
        if (held)
            fault(verify, key.text, catalog->entries.items[i].name, problem);
    }
    if (verify->faults == before)
        fault(verify, key.text, NULL, problem);
    for (uint32_t i = 0; i < catalog->writers.items[writer].object_count; i++)
        if ((problem = data_absence(verify, writer, i, &key)))
            fault(verify, key.text, NULL, problem);
}

static s3ckpt_status plan_writer(struct verify *verify, size_t writer, s3ckpt_error *error)
{
    const struct loaded_index *index = &verify->checkpoint->indexes[writer];
    for (size_t i = 0; i < index->head.blocks.count; i++) {
        struct wire block = wire_over(index->blocks[i].content.data, index->blocks[i].content.size);
        for (struct record record; index_next_record(&block, &record);)
            TRY(cover_for_check(&verify->plan, verify->checkpoint, writer, record, error));
    }
    return S3CKPT_OK;
}

/* Reports each entry once for each object, or more often if memory runs out. */
static void report_read(struct verify *verify, const struct read *read, const char *key, const char *problem)
{
    const char *entry = verify->plan.origins.items[read->origin].name;
    SCOPED(buffer_free) struct buffer both = {0};
    buffer_print(&both, "%s/%s", key, entry);
    if (!both.failed && table_has(&verify->reported, both.data))
        return;
    table_add(&verify->reported, buffer_text(&both), NULL);
    fault(verify, key, entry, problem);
}

static void drop_absent(struct verify *verify)
{
    struct read_plan *plan = &verify->plan;
    struct key key;
    size_t kept = 0;
    FOR_EACH (const struct read, read, plan->reads) {
        bool present = true;
        struct layer layer;
        for (size_t i = 0; read->chunk.stored_size && chunk_layer(&read->chunk, i, &layer); i++) {
            const char *problem = layer_absence(verify, read->writer, &layer, &key);
            if (problem)
                report_read(verify, read, key.text, problem);
            present &= !problem;
        }
        if (present && !verify->quick)
            plan->reads.items[kept++] = *read;
    }
    plan->reads.count = kept;
}

static s3ckpt_status check_chunks(struct verify *verify, const struct call *call)
{
    struct read_plan *plan = &verify->plan;
    SCOPED(array_free) uint8_t *damaged = allocate(plan->reads.count, sizeof *damaged);
    if (!damaged)
        return fail_memory(call->error);
    /* Every rank's copies are read too, although the manifest's total leaves them out. */
    uint64_t reach = verify->progress.done;
    for (size_t i = 0; i < plan->reads.count; i++)
        reach += plan->reads.items[i].chunk.raw_size;
    verify->progress.total = MAX(verify->progress.total, reach);
    TRY(fetch_chunks(verify->checkpoint, plan, damaged, &verify->progress, call));
    for (size_t i = 0; i < plan->reads.count; i++) {
        const struct read *read = &plan->reads.items[i];
        struct layer layer;
        if (damaged[i] && chunk_layer(&read->chunk, damaged[i] - 1U, &layer))
            report_read(verify, read,
                        checkpoint_data_key(verify->checkpoint, read->writer, layer.base, layer.object).text,
                        "fails its checksum");
    }
    return S3CKPT_OK;
}

static s3ckpt_status check_window(struct verify *verify, const struct call *call)
{
    TRY(workers_each(verify->checkpoint->engine->network, verify->count, load_index, verify, call));
    for (size_t i = 0; i < verify->count; i++) {
        s3ckpt_status status =
            verify->unreadable[i] ? S3CKPT_DAMAGED : plan_writer(verify, verify->first + i, call->error);
        if (status == S3CKPT_DAMAGED)
            report_index(verify, verify->first + i);
        else
            TRY(status);
    }
    drop_absent(verify);
    return check_chunks(verify, call);
}

static s3ckpt_status check_layouts(struct verify *verify, s3ckpt_error *error)
{
    const s3ckpt_checkpoint *checkpoint = verify->checkpoint;
    const struct catalog *catalog = &checkpoint->catalog;
    SCOPED(array_free) bool *checked = allocate(catalog->layouts.count, sizeof *checked);
    if (!checked)
        return fail_memory(error);
    FOR_EACH (const struct catalog_entry, entry, catalog->entries) {
        struct layout_cursor boxes = catalog_boxes(catalog, entry);
        struct layout_fault where;
        if (!entry->per_rank && !checked[entry->layout] && !layout_tiles(&boxes, &where))
            fault(verify,
                  key_catalog(checkpoint->name, checkpoint->manifest.id.save,
                              checkpoint->manifest.catalog_nonce)
                      .text,
                  entry->name, "its boxes do not tile it");
        checked[entry->layout] = true;
    }
    return S3CKPT_OK;
}

static s3ckpt_status list_need(void *user, size_t index, const struct call *call)
{
    struct verify *verify = user;
    const s3ckpt_checkpoint *checkpoint = verify->checkpoint;
    return folder_list(checkpoint->series->store, checkpoint->manifest.needs.items[index].name,
                       &verify->needed[index], call);
}

static s3ckpt_status check(struct verify *verify, const struct call *call)
{
    s3ckpt_checkpoint *checkpoint = verify->checkpoint;
    size_t writers = checkpoint->catalog.writers.count;
    TRY(folder_list(checkpoint->series->store, checkpoint->name, &verify->folder, call));
    const need_list *needs = &checkpoint->manifest.needs;
    TRY(workers_each(checkpoint->engine->network, needs->count, list_need, verify, call));
    for (size_t i = 0; i < needs->count; i++)
        verify->lacks_need |=
            folder_data_bytes(&verify->needed[i], needs->items[i].save) != needs->items[i].stored_bytes;
    /* A deleter takes the manifest first, so objects that are missing beside one are lost, not pruned. */
    if (verify->lacks_need || folder_check(&verify->folder, &checkpoint->manifest, &checkpoint->catalog,
                                           call->error) != S3CKPT_OK) {
        s3ckpt_status status = checkpoint_explain(checkpoint, S3CKPT_NOT_FOUND, call);
        if (status != S3CKPT_DAMAGED)
            return status;
    }
    TRY(check_layouts(verify, call->error));
    for (; verify->first < writers; verify->first += verify->count) {
        verify->count = MIN(WINDOW, writers - verify->first);
        s3ckpt_status status = check_window(verify, call);
        read_plan_free(&verify->plan);
        for (size_t i = 0; i < verify->count; i++)
            index_unload(&checkpoint->indexes[verify->first + i]);
        TRY(status);
    }
    return verify->faults ? error_copy(call->error, &verify->first_fault) : S3CKPT_OK;
}

s3ckpt_status s3ckpt_checkpoint_verify(s3ckpt_checkpoint *checkpoint, bool quick,
                                       void (*damaged)(void *user, const char *key, const char *entry,
                                                       const char *problem),
                                       void *user, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call;
    TRY(checkpoint_enter(checkpoint, &cancel, &call, error));
    struct verify verify = {.checkpoint = checkpoint,
                            .quick = quick,
                            .report = damaged,
                            .user = user,
                            .progress.total = checkpoint->manifest.bytes};
    s3ckpt_status status = check(&verify, &call);
    const char *save = checkpoint->manifest.id.save;
    if (!status && !quick &&
        (folder_has(&verify.folder, save, KEY_FLAG) ||
         damage_is_remembered(checkpoint->series, checkpoint->name, save)))
        damage_clear(checkpoint->series, checkpoint->name, save, &call);
    folder_free(&verify.folder);
    for (size_t i = 0; i < COUNT_OF(verify.needed); i++)
        folder_free(&verify.needed[i]);
    table_free(&verify.reported);
    return checkpoint_explain(checkpoint, status, &call);
}
