#include "commit/merge.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/name_list.h"
#include "codec/crc32c.h"
#include "commit/replicas.h"
#include "format/limits.h"

enum { RANKS_NAMED = 20 };

struct merged {
    struct form form;
    unsigned flags;
    uint32_t first_rank;
    uint64_t stored_bytes, box_count;
    struct buffer layout;
    struct placed last;
    tally_list replicas;
    uint64_t spare_bytes; /* These bytes are stored for ranks' copies that the layout does not list. */
};

/* Returns false for bookkeeping, an entry without bytes, and a value that only says that there is nothing. */
static bool is_content(struct record record, const struct index_head *head)
{
    static const char *const hollow[] = {"{}", "[]", "null"};
    struct piece piece;
    struct chunk chunk;
    uint64_t bytes = form_bytes(&record.form);
    if (!bytes || strncmp(record.name, S3CKPT_BOOKKEEPING, strlen(S3CKPT_BOOKKEEPING)) == 0)
        return false;
    if (record.form.kind != S3CKPT_KIND_VALUE)
        return true;
    if (!index_next_piece(&record, &piece) || !index_next_chunk(&piece, &head->summary, &chunk))
        return false; /* Another rank holds its bytes. */
    /* No two texts of one length up to four bytes have the same checksum. */
    for (size_t i = 0; i < COUNT_OF(hollow); i++)
        if (bytes == strlen(hollow[i]) && chunk.crc32c == crc32c(0, hollow[i], bytes))
            return false;
    return true;
}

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
    FOR_EACH (const struct index_base, base, head->bases)
        TRY(table_add(&merge->needs, base->save, error));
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
    for (int64_t previous = -1; named <= RANKS_NAMED && layout_next(&boxes); previous = boxes.at.writer)
        if (boxes.at.writer != previous)
            error_append(error, "%s%" PRIu32, named++ ? ", " : "; parts of it came from ranks ",
                         rank_of(merge, boxes.at.writer));
    error_append(error, "%s; the boxes must cover it, and every declared replica must take part",
                 named > RANKS_NAMED ? ", ..." : "");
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
    bool may_vary = (entry->flags & record->flags) != 0; /* Both are per rank, or both are loose. */
    if (may_vary ? entry->form.kind != record->form.kind : !form_equal(&entry->form, &record->form))
        return fail(error, S3CKPT_MISMATCH, "\"%s\" is %s on rank %" PRIu32 " but %s on rank %" PRIu32,
                    record->name, form_label(&entry->form).text, entry->first_rank,
                    form_label(&record->form).text, rank);
    return S3CKPT_OK;
}

static s3ckpt_status count_stored(struct piece piece, const struct index_head *head, uint64_t *bytes,
                                  s3ckpt_error *error)
{
    for (struct chunk chunk; index_next_chunk(&piece, &head->summary, &chunk);) {
        *bytes += chunk.base ? 0 : chunk.stored_size;
        for (struct layer layer; index_next_difference(&chunk.differences, &layer);)
            *bytes += layer.base ? 0 : layer.stored_size;
    }
    return wire_verdict(&piece.chunks, error);
}

static s3ckpt_status add_claims(const struct merge *merge, struct merged *entry, struct record *record,
                                const struct index_head *head, int64_t writer, s3ckpt_error *error)
{
    uint32_t rank = rank_of(merge, writer);
    for (struct claim claim; index_next_claim(record, &claim);) {
        if (claim.terms < TERMS_KEEP)
            return fail(error, S3CKPT_MISMATCH, "rank %" PRIu32 " runs an older s3ckpt; upgrade every rank",
                        rank);
        if (writer != rank) /* A copy that is added at the commit belongs to no rank. */
            claim.terms = MAX(claim.terms, TERMS_FIRST);
        if (wire_more(&claim.copy.chunks))
            TRY(count_stored(claim.copy, head, &entry->spare_bytes, error));
        if (!replicas_add(&entry->replicas, &record->form, &claim, rank))
            return fail_memory(error);
    }
    return wire_verdict(&record->claims, error);
}

static s3ckpt_status add_pieces(struct merged *entry, struct record *record, const struct index_head *head,
                                int64_t writer, s3ckpt_error *error)
{
    for (struct piece piece; index_next_piece(record, &piece);) {
        TRY(count_stored(piece, head, &entry->stored_bytes, error));
        layout_put(&entry->layout, record->form.ndim, &entry->last, &(struct placed){writer, piece.box});
        entry->box_count++;
    }
    if (entry->layout.failed)
        return fail_memory(error);
    return wire_verdict(&record->pieces, error);
}

/* Adds a per-rank entry. The writer's own pieces must tile its copy, and the layout lists only the writer. */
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
        merge->has_content = merge->has_content || is_content(record, head);
        TRY(find_entry(merge, &record, rank, &entry, error));
        TRY(add_claims(merge, entry, &record, head, writer, error));
        if (record.flags & RECORD_PER_RANK) {
            TRY(add_own_copy(merge, entry, &record, head, writer, error));
        } else if (!(entry->flags & record.flags & RECORD_LOOSE)) {
            entry->flags = 0;
            TRY(add_pieces(entry, &record, head, writer, error));
        } else if (!entry->box_count) {
            entry->form = record.form;
            TRY(add_pieces(entry, &record, head, writer, error));
        } else {
            for (struct piece piece; index_next_piece(&record, &piece);)
                TRY(count_stored(piece, head, &entry->spare_bytes, error));
        }
    }
    return wire_verdict(&block, error);
}

/* This gathers entries whose copies differ and are treated alike, so that they share one line of warning. */
struct differing {
    const char *first;
    uint32_t ranks[2];
    struct name_list others;
};

static void note_differing(struct differing *differing, const char *name,
                           const struct replica_verdict *verdict)
{
    if (differing->first)
        name_list_add(&differing->others, name);
    else
        *differing = (struct differing){name, {verdict->ranks[0], verdict->ranks[1]}, {{0}, 0, 0, 0}};
}

static void warn_of(const struct differing *differing, const char *fate, struct log *log,
                    struct buffer *warnings)
{
    char ranks[64];
    if (!differing->first)
        return;
    if (differing->ranks[0] == differing->ranks[1])
        text_print(ranks, sizeof ranks, "rank %" PRIu32 " and the other writers", differing->ranks[0]);
    else
        text_print(ranks, sizeof ranks, "ranks %" PRIu32 " and %" PRIu32, differing->ranks[0],
                   differing->ranks[1]);
    log_warn(log, warnings, "\"%.300s\" differs between %s%s%s; %s", differing->first, ranks,
             differing->others.count ? ", and ranks also differ in " : "", differing->others.text, fate);
}

/* Call this before the catalog is sorted, while its entries are numbered like those of the merge. */
static s3ckpt_status check_replicas(struct merge *merge, struct log *log, struct buffer *warnings,
                                    s3ckpt_error *error)
{
    struct differing kept = {0}, dropped = {0};
    for (size_t i = 0; i < merge->entries.count; i++) {
        struct catalog_entry *listed = &merge->catalog.entries.items[i];
        struct replica_verdict verdict;
        TRY(replicas_judge(&merge->entries.items[i].replicas, listed->name, &verdict, error));
        listed->difference = verdict.difference;
        if (verdict.difference)
            note_differing(verdict.difference == DIFFERENCE_KEPT ? &kept : &dropped, listed->name, &verdict);
        if (verdict.difference == DIFFERENCE_KEPT) {
            listed->stored_bytes += merge->entries.items[i].spare_bytes;
            merge->features |= FEATURE_BIT(FEATURE_DIFFERING_COPIES);
        }
    }
    warn_of(&kept, "every rank's copy is kept, and another world size will get the lowest rank's", log,
            warnings);
    warn_of(&dropped,
            "only the lowest rank's copy is saved, so mark as per rank what each rank must get back", log,
            warnings);
    return S3CKPT_OK;
}

static s3ckpt_status catalogue(struct merge *merge, const char *name, struct merged *entry,
                               s3ckpt_error *error)
{
    struct catalog *catalog = &merge->catalog;
    struct catalog_entry listed = {.name = name,
                                   .form = entry->form,
                                   .per_rank = entry->flags & RECORD_PER_RANK,
                                   .stored_bytes = entry->stored_bytes};
    TRY(replicas_comparable(&entry->replicas, name, error));
    /*
     * The shape is made part of the key, so that one check of the tiling serves every entry that shares the
     * layout.
     */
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
    TRY(check_replicas(merge, log, warnings, error));
    array_sort(&merge->catalog.entries, compare_entries);
    return S3CKPT_OK;
}

void merge_free(struct merge *merge)
{
    FOR_EACH (struct merged, entry, merge->entries) {
        buffer_free(&entry->layout);
        free(entry->replicas.items);
    }
    free(merge->entries.items);
    table_free(&merge->needs);
    table_free(&merge->names);
    table_free(&merge->layouts);
    catalog_free(&merge->catalog);
}
