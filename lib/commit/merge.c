#include "commit/merge.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "format/limits.h"

enum { DIFFERENCES_NAMED = 20 };

struct seen_claim {
    uint64_t box_hash;
    uint32_t digest;
    uint32_t rank : 31, strict : 1;
};

struct merged {
    struct form form;
    unsigned flags;
    uint32_t first_rank;
    uint64_t stored_bytes, box_count;
    struct buffer layout;
    struct placed last;
    ARRAY(struct seen_claim) claims;
};

static uint32_t rank_of(const struct merge *merge, int64_t writer)
{
    return merge->catalog.writers.items[writer].id.rank;
}

s3ckpt_status merge_writer(struct merge *merge, const struct receipt *receipt, const struct index_head *head,
                           s3ckpt_error *error)
{
    struct catalog *catalog = &merge->catalog;
    struct catalog_writer writer = {receipt->writer, receipt->index_size, receipt->head,
                                    catalog->object_sizes.count, head->summary.object_count};
    merge->features |= head->summary.features;
    for (size_t i = 0; i < writer.object_count; i++) {
        merge->stored_bytes += head->summary.object_sizes[i];
        if (!array_push(&catalog->object_sizes, head->summary.object_sizes[i]))
            return fail_memory(error);
    }
    return array_push(&catalog->writers, writer) ? S3CKPT_OK : fail_memory(error);
}

static s3ckpt_status check_tiling(const struct merge *merge, const char *name, const struct form *form,
                                  const struct buffer *layout, s3ckpt_error *error)
{
    struct layout_cursor boxes =
        layout_begin(wire_over(layout->data, layout->size), form, merge->catalog.writers.count);
    struct layout_fault fault;
    if (layout_tiles(&boxes, &fault))
        return S3CKPT_OK;
    struct label where = point_label(form->ndim, fault.point);
    if (fault.writers[0] >= 0)
        return fail(error, S3CKPT_MISMATCH,
                    "ranks %" PRIu32 " and %" PRIu32
                    " both hold element %s of \"%s\", %s; their boxes must not overlap, "
                    "unless they are declared as replicas or per rank",
                    rank_of(merge, fault.writers[0]), rank_of(merge, fault.writers[1]), where.text, name,
                    form_label(form).text);
    error_set(error, S3CKPT_MISMATCH, "no rank holds element %s of \"%s\", %s", where.text, name,
              form_label(form).text);
    int named = 0;
    for (int64_t previous = -1; named <= DIFFERENCES_NAMED && layout_next(&boxes); previous = boxes.at.writer)
        if (boxes.at.writer != previous)
            error_append(error, "%s%" PRIu32, named++ ? ", " : "; parts of it came from ranks ",
                         rank_of(merge, boxes.at.writer));
    error_append(error, "%s; the boxes must cover it, and every declared replica must take part",
                 named > DIFFERENCES_NAMED ? ", ..." : "");
    return S3CKPT_MISMATCH;
}

static s3ckpt_status find_entry(struct merge *merge, const struct record *record, uint32_t rank,
                                struct merged **found, s3ckpt_error *error)
{
    size_t number;
    if (!array_reserve(&merge->entries, 1) ||
        !table_intern(&merge->names, record->name, strlen(record->name), &number))
        return fail_memory(error);
    struct merged *entry = *found = &merge->entries.items[number];
    if (number == merge->entries.count) {
        *entry = (struct merged){.form = record->form, .flags = record->flags, .first_rank = rank};
        if (++merge->entries.count > LIMIT_ENTRIES)
            return fail(error, S3CKPT_INVALID, "a checkpoint holds at most %d entries", LIMIT_ENTRIES);
    }
    if ((entry->flags ^ record->flags) & RECORD_PER_RANK)
        return fail(error, S3CKPT_MISMATCH,
                    "\"%s\" is per rank on only one of ranks %" PRIu32 " and %" PRIu32, record->name,
                    entry->first_rank, rank);
    bool may_vary = (entry->flags & record->flags) != 0; /* both per rank, or both loose */
    if (may_vary ? entry->form.kind != record->form.kind : !form_equal(&entry->form, &record->form))
        return fail(error, S3CKPT_MISMATCH, "\"%s\" is %s on rank %" PRIu32 " but %s on rank %" PRIu32,
                    record->name, form_label(&entry->form).text, entry->first_rank,
                    form_label(&record->form).text, rank);
    return S3CKPT_OK;
}

static s3ckpt_status add_claims(struct merged *entry, struct record *record, uint32_t rank,
                                s3ckpt_error *error)
{
    for (struct claim claim; index_next_claim(record, &claim);) {
        struct seen_claim *last = entry->claims.count ? &entry->claims.items[entry->claims.count - 1] : NULL;
        if (last && last->box_hash == claim.box_hash && last->digest == claim.digest &&
            last->strict == claim.strict)
            continue;
        if (!array_push(&entry->claims,
                        (struct seen_claim){claim.box_hash, claim.digest, rank & INT32_MAX, claim.strict}))
            return fail_memory(error);
    }
    return wire_verdict(&record->claims, error);
}

static s3ckpt_status add_pieces(struct merged *entry, struct record *record, const struct index_head *head,
                                int64_t writer, s3ckpt_error *error)
{
    for (struct piece piece; index_next_piece(record, &piece);) {
        for (struct chunk chunk; index_next_chunk(&piece, &head->summary, &chunk);)
            entry->stored_bytes += chunk.stored_size;
        TRY(wire_verdict(&piece.chunks, error));
        layout_put(&entry->layout, record->form.ndim, &entry->last, &(struct placed){writer, piece.box});
        entry->box_count++;
    }
    if (entry->layout.failed)
        return fail_memory(error);
    return wire_verdict(&record->pieces, error);
}

/* The writer's own pieces must tile its copy. The layout lists only the writer. */
static s3ckpt_status add_own_copy(struct merge *merge, struct merged *entry, struct record *record,
                                  const struct index_head *head, int64_t writer, s3ckpt_error *error)
{
    if (entry->box_count && rank_of(merge, writer) != writer)
        return fail(error, S3CKPT_MISMATCH, "the commit adds \"%s\", which ranks have saved already",
                    record->name);
    struct merged copy = {0};
    s3ckpt_status status = add_pieces(&copy, record, head, writer, error);
    if (!status)
        status = check_tiling(merge, record->name, &record->form, &copy.layout, error);
    buffer_free(&copy.layout);
    layout_put(&entry->layout, 0, &entry->last, &(struct placed){.writer = writer});
    entry->box_count++;
    entry->stored_bytes += copy.stored_bytes;
    merge->bytes += form_bytes(&record->form);
    return !status && entry->layout.failed ? fail_memory(error) : status;
}

s3ckpt_status merge_block(struct merge *merge, const struct index_head *head, struct wire block,
                          s3ckpt_error *error)
{
    int64_t writer = (int64_t)merge->catalog.writers.count - 1;
    uint32_t rank = rank_of(merge, writer);
    for (struct record record; index_next_record(&block, &record);) {
        struct merged *entry;
        TRY(find_entry(merge, &record, rank, &entry, error));
        TRY(add_claims(entry, &record, rank, error));
        if (record.flags & RECORD_PER_RANK) {
            TRY(add_own_copy(merge, entry, &record, head, writer, error));
        } else if (!(entry->flags & record.flags & RECORD_LOOSE)) {
            entry->flags = 0;
            TRY(add_pieces(entry, &record, head, writer, error));
        } else if (!entry->box_count) {
            entry->form = record.form;
            TRY(add_pieces(entry, &record, head, writer, error));
        }
    }
    return wire_verdict(&block, error);
}

static int compare_claims(const void *left, const void *right)
{
    const struct seen_claim *a = left, *b = right;
    return a->box_hash != b->box_hash ? COMPARE(a->box_hash, b->box_hash)
                                      : COMPARE((int)a->rank, (int)b->rank);
}

/* Finds two claims on one box that differ, and prefers a pair that is strict. */
static const struct seen_claim *find_difference(struct merged *entry)
{
    const struct seen_claim *found = NULL;
    sort_items(entry->claims.items, entry->claims.count, sizeof *entry->claims.items, compare_claims);
    for (size_t i = 1; i < entry->claims.count; i++) {
        const struct seen_claim *pair = &entry->claims.items[i - 1];
        if (pair[0].box_hash != pair[1].box_hash || pair[0].digest == pair[1].digest)
            continue;
        if (pair[0].strict || pair[1].strict)
            return pair;
        found = found ? found : pair;
    }
    return found;
}

static s3ckpt_status check_replicas(struct merge *merge, struct log *log, struct buffer *warnings,
                                    s3ckpt_error *error)
{
    size_t differing = 0;
    for (size_t i = 0; i < merge->entries.count; i++) {
        const char *name = merge->names.keys.items[i].data;
        const struct seen_claim *pair = find_difference(&merge->entries.items[i]);
        if (pair && (pair[0].strict || pair[1].strict))
            return fail(error, S3CKPT_MISMATCH,
                        "ranks %d and %d are declared as replicas of \"%s\" but hold different data; if "
                        "these are shards, "
                        "give each its box (in Python, Shard), or a name of its own (Scoped or PerRank)",
                        (int)pair[0].rank, (int)pair[1].rank, name);
        if (pair && ++differing <= DIFFERENCES_NAMED)
            log_warn(log, warnings,
                     "\"%s\" differs between ranks %d and %d, and only the first copy is saved; mark it as "
                     "per rank to keep each",
                     name, (int)pair[0].rank, (int)pair[1].rank);
    }
    if (differing > DIFFERENCES_NAMED)
        log_warn(log, warnings, "%zu more entries differ between ranks", differing - DIFFERENCES_NAMED);
    return S3CKPT_OK;
}

static s3ckpt_status catalogue(struct merge *merge, const char *name, struct merged *entry,
                               s3ckpt_error *error)
{
    struct catalog *catalog = &merge->catalog;
    struct catalog_entry listed = {name, entry->form, entry->flags & RECORD_PER_RANK, entry->stored_bytes, 0};
    /* The shape joins the key, so that one check of the tiling serves every entry that shares the layout. */
    size_t size = entry->layout.size;
    int ndim = listed.per_rank ? 0 : entry->form.ndim;
    buffer_append(&entry->layout, entry->form.shape, (size_t)ndim * sizeof(int64_t));
    wire_put(&entry->layout, listed.per_rank ? S3CKPT_MAX_DIMS + 1 : (uint64_t)ndim);
    if (entry->layout.failed ||
        !table_intern(&merge->layouts, entry->layout.data, entry->layout.size, &listed.layout))
        return fail_memory(error);
    buffer_truncate(&entry->layout, size);
    if (listed.layout == catalog->layouts.count) {
        if (!listed.per_rank)
            TRY(check_tiling(merge, name, &entry->form, &entry->layout, error));
        struct wire boxes = wire_over(merge->layouts.keys.items[listed.layout].data, size);
        if (!array_push(&catalog->layouts, (struct catalog_layout){boxes, entry->box_count}))
            return fail_memory(error);
    }
    buffer_free(&entry->layout);
    if (!listed.per_rank)
        merge->bytes += form_bytes(&entry->form);
    return array_push(&catalog->entries, listed) ? S3CKPT_OK : fail_memory(error);
}

static int compare_entries(const void *a, const void *b)
{
    return strcmp(((const struct catalog_entry *)a)->name, ((const struct catalog_entry *)b)->name);
}

s3ckpt_status merge_finish(struct merge *merge, struct log *log, struct buffer *warnings, s3ckpt_error *error)
{
    for (size_t i = 0; i < merge->entries.count; i++)
        TRY(catalogue(merge, merge->names.keys.items[i].data, &merge->entries.items[i], error));
    sort_items(merge->catalog.entries.items, merge->catalog.entries.count, sizeof(struct catalog_entry),
               compare_entries);
    return check_replicas(merge, log, warnings, error);
}

void merge_free(struct merge *merge)
{
    for (size_t i = 0; i < merge->entries.count; i++) {
        buffer_free(&merge->entries.items[i].layout);
        free(merge->entries.items[i].claims.items);
    }
    free(merge->entries.items);
    table_free(&merge->names);
    table_free(&merge->layouts);
    catalog_free(&merge->catalog);
}
