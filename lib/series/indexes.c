#include "series/indexes.h"

#include <stdlib.h>
#include <string.h>

#include "series/records.h"

/*
 * An index up to this size is fetched whole, since a second request would cost more than the bytes that it
 * spares.
 */
#define SMALL_INDEX (32 * KIB)

struct index_fetch {
    struct loaded_index *index;
    const struct index_source *source;
    size_t first, count;
};

static s3ckpt_status unpack_block(const char *stored, const struct index_block *listed,
                                  struct loaded_block *block, s3ckpt_error *error)
{
    TRY(frame_unpack(stored, listed->frame, &block->content, error));
    struct wire in = wire_over(block->content.data, block->content.size);
    const char *previous = NULL;
    block->records.count = 0;
    for (struct record record; index_next_record(&in, &record); previous = record.name) {
        if (previous ? strcmp(previous, record.name) >= 0 : strcmp(listed->first_name, record.name) != 0)
            return fail_malformed(error);
        if (!array_push(&block->records, record.name))
            return fail_memory(error);
    }
    block->loaded = !in.bad;
    return wire_verdict(&in, error);
}

static s3ckpt_status unpack_blocks(struct loaded_index *index, const char *stored, size_t first, size_t count,
                                   s3ckpt_error *error)
{
    for (size_t i = first; i < first + count; i++) {
        if (!index->blocks[i].loaded)
            TRY(unpack_block(stored, &index->head.blocks.items[i], &index->blocks[i], error));
        stored += index->head.blocks.items[i].frame.size;
    }
    return S3CKPT_OK;
}

static s3ckpt_status accept_head(void *user, const struct buffer *stored, s3ckpt_error *error)
{
    const struct index_fetch *fetch = user;
    struct loaded_index *index = fetch->index;
    index_unload(index);
    index->fetched_bytes += stored->size;
    TRY(index_head_parse(stored->data, fetch->source->head, fetch->source->size, &index->head, error));
    index->blocks = allocate(index->head.blocks.count, sizeof *index->blocks);
    if (!index->blocks)
        return fail_memory(error);
    if (stored->size < fetch->source->size)
        return S3CKPT_OK;
    return unpack_blocks(index, stored->data + fetch->source->head.size, 0, index->head.blocks.count, error);
}

s3ckpt_status index_load(struct loaded_index *index, const struct index_source *source, bool whole,
                         const struct call *call)
{
    if (index->blocks)
        return S3CKPT_OK;
    struct index_fetch fetch = {index, source, 0, 0};
    if (source->bytes)
        return accept_head(&fetch, source->bytes, call->error);
    uint64_t size = whole || source->size <= SMALL_INDEX ? source->size : source->head.size;
    return record_fetch(source->store, source->key.text, 0, size, accept_head, &fetch, call);
}

static s3ckpt_status accept_blocks(void *user, const struct buffer *stored, s3ckpt_error *error)
{
    const struct index_fetch *fetch = user;
    fetch->index->fetched_bytes += stored->size;
    return unpack_blocks(fetch->index, stored->data, fetch->first, fetch->count, error);
}

s3ckpt_status index_load_blocks(struct loaded_index *index, const struct index_source *source, size_t first,
                                size_t count, const struct call *call)
{
    const struct index_block *from = &index->head.blocks.items[first], *last = from + count - 1;
    return record_fetch(source->store, source->key.text, from->offset,
                        last->offset + last->frame.size - from->offset, accept_blocks,
                        &(struct index_fetch){index, source, first, count}, call);
}

void index_unload(struct loaded_index *index)
{
    for (size_t i = 0; index->blocks && i < index->head.blocks.count; i++) {
        buffer_free(&index->blocks[i].content);
        free(index->blocks[i].records.items);
    }
    free(index->blocks);
    index->blocks = NULL;
    index_head_free(&index->head);
}

static int compare_name(const void *name, const void *record)
{
    return strcmp(name, *(const char *const *)record);
}

bool index_find(const struct loaded_index *index, const char *name, struct record *record)
{
    const struct index_block *listed = index_head_find(&index->head, name);
    const struct loaded_block *block = listed ? &index->blocks[listed - index->head.blocks.items] : NULL;
    const char **start = block && block->loaded ? array_find(&block->records, name, compare_name) : NULL;
    if (!start)
        return false;
    struct wire in = wire_over(*start, block->content.size - (size_t)(*start - block->content.data));
    return index_next_record(&in, record);
}
