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
    struct fetch_progress progress;
    size_t faults;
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

/* A quick check reads an index only to name the entries in a missing object. */
static bool needs_index(const struct verify *verify, size_t writer)
{
    struct key key;
    bool needed = !verify->quick;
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

/* Reports each entry once for each object. The reads must come in the order in which they are stored. */
static void report_read(struct verify *verify, const struct read *read, struct read *last, const char *key,
                        const char *problem)
{
    const struct origin *origins = verify->plan.origins.items;
    if (!last->chunk.raw_size || last->writer != read->writer || last->chunk.object != read->chunk.object ||
        origins[last->origin].name != origins[read->origin].name)
        fault(verify, key, origins[read->origin].name, problem);
    *last = *read;
}

static void drop_absent(struct verify *verify)
{
    struct read_plan *plan = &verify->plan;
    struct read last = {0};
    struct key key;
    size_t kept = 0;
    FOR_EACH (const struct read, read, plan->reads) {
        const char *problem =
            read->chunk.stored_size ? data_absence(verify, read->writer, read->chunk.object, &key) : NULL;
        if (problem)
            report_read(verify, read, &last, key.text, problem);
        else if (!verify->quick)
            plan->reads.items[kept++] = *read;
    }
    plan->reads.count = kept;
}

static s3ckpt_status check_chunks(struct verify *verify, const struct call *call)
{
    struct read_plan *plan = &verify->plan;
    SCOPED(array_free) bool *damaged = allocate(plan->reads.count, sizeof *damaged);
    if (!damaged)
        return fail_memory(call->error);
    /* Every rank's copies are read too, although the manifest's total leaves them out. */
    uint64_t reach = verify->progress.done;
    for (size_t i = 0; i < plan->reads.count; i++)
        reach += plan->reads.items[i].chunk.raw_size;
    verify->progress.total = MAX(verify->progress.total, reach);
    TRY(fetch_chunks(verify->checkpoint, plan, damaged, &verify->progress, call));
    struct read last = {0};
    for (size_t i = 0; i < plan->reads.count; i++) {
        struct key key;
        if (!damaged[i])
            continue;
        data_absence(verify, plan->reads.items[i].writer, plan->reads.items[i].chunk.object, &key);
        report_read(verify, &plan->reads.items[i], &last, key.text, "fails its checksum");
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

static s3ckpt_status check(struct verify *verify, const struct call *call)
{
    s3ckpt_checkpoint *checkpoint = verify->checkpoint;
    size_t writers = checkpoint->catalog.writers.count;
    TRY(folder_list(checkpoint->series->store, checkpoint->name, &verify->folder, call));
    /* A deleter takes the manifest first, so objects that are missing beside one are lost, not pruned. */
    if (folder_check(&verify->folder, &checkpoint->manifest, &checkpoint->catalog, call->error) !=
        S3CKPT_OK) {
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
    return checkpoint_explain(checkpoint, status, &call);
}
