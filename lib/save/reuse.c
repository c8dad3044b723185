#include "save/reuse.h"

#include <string.h>

#include "series/records.h"

void last_commit_take(struct last_commit *last, struct commit *commit, const struct receipt *receipt)
{
    last_commit_free(last);
    *last = (struct last_commit){{.step = commit->step, .id = commit->manifest.id},
                                 *receipt,
                                 commit->index,
                                 commit->published.manifest};
    memcpy(last->head.name, commit->name, NAME_SIZE);
    commit->index = commit->published.manifest = (struct buffer){0};
}

void last_commit_free(struct last_commit *last)
{
    buffer_free(&last->index);
    buffer_free(&last->manifest);
}

/* Finds this rank's index in a checkpoint. Its size stays 0 if there were fewer ranks then. */
static s3ckpt_status fetch_receipt(const struct commit *commit, struct receipt *receipt,
                                   const struct call *call)
{
    struct store *store = commit->series->store;
    const struct head *previous = &commit->base_choice.previous;
    SCOPED(manifest_free) struct manifest manifest = {0};
    SCOPED(catalog_free) struct catalog catalog = {0};
    TRY(manifest_load(store, previous->name, &previous->id, &manifest, call));
    if (commit->writer.rank >= (uint32_t)manifest.world_size)
        return S3CKPT_OK;
    TRY(catalog_load(store, previous->name, &manifest, &catalog, call));
    const struct catalog_writer *writer = &catalog.writers.items[commit->writer.rank];
    *receipt = (struct receipt){.writer = writer->id, .index_size = writer->index_size, .head = writer->head};
    return S3CKPT_OK;
}

/* This gathers the chunks of the previous index. */
struct chunk_search {
    struct reuse *reuse;
    uint64_t allowed; /* This has a bit for each of the bases. */
    uint64_t bytes, usable_bytes;
};

static bool is_usable(const struct chunk_search *search, const struct chunk *chunk)
{
    struct wire differences = chunk->differences;
    bool usable = chunk->codec != CODEC_ZEROS && (search->allowed >> chunk->base & 1);
    /* A copy that was made to stand alone starts a new chain, but its chunks keep their differences. */
    size_t count = 0;
    for (struct layer layer; usable && index_next_difference(&differences, &layer);)
        usable = (search->allowed >> layer.base & 1) && ++count < LIMIT_BASES;
    return usable;
}

static s3ckpt_status search_piece(struct chunk_search *search, struct piece piece, s3ckpt_error *error)
{
    struct reuse *reuse = search->reuse;
    for (struct chunk chunk; index_next_chunk(&piece, &reuse->index.head.summary, &chunk);) {
        search->bytes += chunk.raw_size;
        if (!is_usable(search, &chunk))
            continue;
        search->usable_bytes += chunk.raw_size;
        if (!array_push(&reuse->chunks, chunk))
            return fail_memory(error);
    }
    return wire_verdict(&piece.chunks, error);
}

static s3ckpt_status search_block(struct chunk_search *search, const struct buffer *content,
                                  s3ckpt_error *error)
{
    struct wire block = wire_over(content->data, content->size);
    for (struct record record; index_next_record(&block, &record);) {
        for (struct piece piece; index_next_piece(&record, &piece);)
            TRY(search_piece(search, piece, error));
        for (struct claim claim; index_next_claim(&record, &claim);)
            if (wire_more(&claim.copy.chunks))
                TRY(search_piece(search, claim.copy, error));
    }
    return S3CKPT_OK;
}

static int compare_chunks(const void *left, const void *right)
{
    const struct chunk *a = left, *b = right;
    int order = digest_compare(&a->digest, &b->digest);
    return order ? order : COMPARE(a->raw_size, b->raw_size);
}

static s3ckpt_status gather_chunks(struct reuse *reuse, const struct commit *commit, struct writer_id writer,
                                   s3ckpt_error *error)
{
    const struct base_choice *choice = &commit->base_choice;
    const struct index_summary *summary = &reuse->index.head.summary;
    struct chunk_search search = {.reuse = reuse};
    if (!(summary->features & FEATURE_BIT(FEATURE_INCREMENTAL)))
        return S3CKPT_OK;
    struct index_base own = {choice->previous.name, choice->previous.id.save, writer, summary->object_sizes,
                             summary->object_count};
    for (size_t i = 0; i <= summary->base_count && i < LIMIT_BASES; i++) {
        int64_t step;
        reuse->bases[i] = i ? summary->bases[i - 1] : own;
        if (name_to_step(commit->series->name_template, reuse->bases[i].name, &step) &&
            step <= choice->last_step)
            search.allowed |= UINT64_C(1) << i;
    }
    for (size_t i = 0; i < reuse->index.head.blocks.count; i++)
        TRY(search_block(&search, &reuse->index.blocks[i].content, error));
    if (choice->restart && search.usable_bytes < search.bytes / 2)
        reuse->chunks.count = 0;
    array_sort(&reuse->chunks, compare_chunks);
    return S3CKPT_OK;
}

s3ckpt_status reuse_load(struct reuse *reuse, const struct commit *commit, const struct last_commit *last,
                         const struct call *call)
{
    const struct head *previous = &commit->base_choice.previous;
    if (!previous->name[0])
        return S3CKPT_OK;
    bool remembered = strcmp(last->receipt.save, previous->id.save) == 0;
    struct receipt receipt = remembered ? last->receipt : (struct receipt){0};
    if (!remembered)
        TRY(fetch_receipt(commit, &receipt, call));
    if (!receipt.index_size)
        return S3CKPT_OK;
    struct index_source source = {commit->series->store,
                                  key_index(previous->name, previous->id.save, receipt.writer),
                                  receipt.index_size, receipt.head, remembered ? &last->index : NULL};
    TRY(index_load(&reuse->index, &source, true, call));
    s3ckpt_status status = gather_chunks(reuse, commit, receipt.writer, call->error);
    if (status)
        reuse->chunks.count = 0;
    return status;
}

void reuse_free(struct reuse *reuse)
{
    index_unload(&reuse->index);
    free(reuse->chunks.items);
}

const struct chunk *reuse_find(const struct reuse *reuse, const struct digest *digest, size_t size)
{
    struct chunk wanted = {.raw_size = (uint32_t)size, .digest = *digest};
    return array_find(&reuse->chunks, &wanted, compare_chunks);
}

static uint32_t renumber(const struct reuse *reuse, struct used_bases *used, uint32_t base)
{
    if (!used->numbers[base]) {
        used->items[used->count] = reuse->bases[base];
        used->numbers[base] = (uint32_t)++used->count;
    }
    return used->numbers[base];
}

void reuse_add_chunk(const struct reuse *reuse, const struct chunk *old, const struct chunk *fresh,
                     struct used_bases *used, struct index_builder *builder)
{
    struct chunk chunk = *old;
    chunk.base = renumber(reuse, used, old->base);
    chunk.crc32c = fresh->crc32c;
    chunk.digest = fresh->digest;
    for (struct layer layer; index_next_difference(&chunk.differences, &layer);) {
        layer.base = renumber(reuse, used, layer.base);
        index_add_difference(builder, &layer);
    }
    if (fresh->stored_size)
        index_add_difference(
            builder, &(struct layer){fresh->offset, 0, fresh->object, fresh->stored_size, old->crc32c});
    index_add_chunk(builder, &chunk);
}
