/* This file fetches only those blocks of the writers' indexes that hold the records wanted. */

#include <string.h>

#include "restore/checkpoint.h"
#include "series/damage.h"
#include "series/records.h"

struct index_source checkpoint_index_source(const s3ckpt_checkpoint *checkpoint, size_t writer)
{
    const struct catalog_writer *listed = &checkpoint->catalog.writers.items[writer];
    struct key key = key_index(checkpoint->name, checkpoint->manifest.id.save, listed->id);
    return (struct index_source){checkpoint->reader, key, listed->index_size, listed->head, NULL};
}

struct key checkpoint_data_key(const s3ckpt_checkpoint *checkpoint, size_t writer, uint32_t base,
                               uint32_t object)
{
    if (!base)
        return key_data(checkpoint->name, checkpoint->manifest.id.save,
                        checkpoint->catalog.writers.items[writer].id, object);
    const struct index_base *listed = &checkpoint->indexes[writer].head.bases.items[base - 1];
    return key_data(listed->name, listed->save, listed->writer, object);
}

void checkpoint_flag_base(s3ckpt_checkpoint *checkpoint, size_t writer, uint32_t base,
                          const struct call *call)
{
    const need_list *needs = &checkpoint->manifest.needs;
    for (size_t i = 0; base && i < needs->count; i++) {
        const struct need *need = &needs->items[i];
        if (strcmp(need->save, checkpoint->indexes[writer].head.bases.items[base - 1].save) == 0 &&
            !(atomic_fetch_or(&checkpoint->flagged_needs, UINT64_C(1) << i) >> i & 1))
            damage_write(checkpoint->series, need->name, need->save, call);
    }
}

struct lookup {
    s3ckpt_checkpoint *checkpoint;
    const struct record_want *wants;
    const size_t *starts; /* This holds the start of each writer's wants, and then the end of the last. */
};

static s3ckpt_status fetch_for_writer(void *user, size_t turn, const struct call *call)
{
    const struct lookup *lookup = user;
    const struct record_want *first = lookup->wants + lookup->starts[turn],
                             *end = lookup->wants + lookup->starts[turn + 1];
    struct loaded_index *index = &lookup->checkpoint->indexes[first->writer];
    struct index_source source = checkpoint_index_source(lookup->checkpoint, first->writer);
    TRY(index_load(index, &source, false, call));

    size_t count = index->head.blocks.count;
    SCOPED(array_free) bool *needed = allocate(count, sizeof *needed);
    if (!needed)
        return fail_memory(call->error);
    for (const struct record_want *want = first; want < end; want++) {
        const struct index_block *block = index_head_find(&index->head, want->name);
        if (block)
            needed[block - index->head.blocks.items] =
                !index->blocks[block - index->head.blocks.items].loaded;
    }
    for (size_t from = 0, to; from < count; from = to + 1) {
        for (to = from; to < count && needed[to];)
            to++;
        if (to > from)
            TRY(index_load_blocks(index, &source, from, to - from, call));
    }
    return S3CKPT_OK;
}

static int compare_wants(const void *a, const void *b)
{
    return COMPARE(((const struct record_want *)a)->writer, ((const struct record_want *)b)->writer);
}

s3ckpt_status checkpoint_fetch_records(s3ckpt_checkpoint *checkpoint, struct record_want *wants, size_t count,
                                       const struct call *call)
{
    SCOPED(array_free) ARRAY(size_t) starts = {0};
    sort_items(wants, count, sizeof *wants, compare_wants);
    for (size_t i = 0; i <= count; i++)
        if ((i == 0 || i == count || wants[i].writer != wants[i - 1].writer) && !array_push(&starts, i))
            return fail_memory(call->error);
    return workers_each(checkpoint->engine->network, starts.count - 1, fetch_for_writer,
                        &(struct lookup){checkpoint, wants, starts.items}, call);
}

static s3ckpt_status blame_index(const s3ckpt_checkpoint *checkpoint, size_t writer, s3ckpt_status status,
                                 s3ckpt_error *error)
{
    struct key key = checkpoint_index_source(checkpoint, writer).key;
    return record_blame(checkpoint->series->store, key.text, status, error);
}

s3ckpt_status checkpoint_bad_index(const s3ckpt_checkpoint *checkpoint, size_t writer, const char *name,
                                   s3ckpt_error *error)
{
    error_set(error, S3CKPT_DAMAGED, "its record of \"%s\" is missing or does not add up", name);
    return blame_index(checkpoint, writer, S3CKPT_DAMAGED, error);
}

s3ckpt_status checkpoint_check_index(const s3ckpt_checkpoint *checkpoint, size_t writer, const char *name,
                                     const struct wire *part, s3ckpt_error *error)
{
    if (part->unknown)
        return blame_index(checkpoint, writer, wire_verdict(part, error), error);
    return part->bad ? checkpoint_bad_index(checkpoint, writer, name, error) : S3CKPT_OK;
}

s3ckpt_status checkpoint_record(const s3ckpt_checkpoint *checkpoint, struct record_want want,
                                struct record *record, s3ckpt_error *error)
{
    return index_find(&checkpoint->indexes[want.writer], want.name, record)
               ? S3CKPT_OK
               : checkpoint_bad_index(checkpoint, want.writer, want.name, error);
}

s3ckpt_status checkpoint_own_record(const s3ckpt_checkpoint *checkpoint, const struct catalog_entry *entry,
                                    size_t writer, struct record *record, bool *held, s3ckpt_error *error)
{
    *held = index_find(&checkpoint->indexes[writer], entry->name, record);
    bool sound = *held ? record->form.kind == entry->form.kind : !entry->per_rank;
    return sound ? S3CKPT_OK : checkpoint_bad_index(checkpoint, writer, entry->name, error);
}
