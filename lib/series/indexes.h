/*
 * A loaded index is one writer's index in memory: its head, and those of its blocks that have been fetched.
 */
#ifndef SERIES_INDEXES_H
#define SERIES_INDEXES_H

#include "format/index.h"
#include "format/keys.h"
#include "store/store.h"

struct loaded_block {
    bool loaded;
    struct buffer content;
    ARRAY(const char *) records; /* Each points to the start of a record, which is its name. */
};

/* It is not loaded when zeroed. */
struct loaded_index {
    struct index_head head;
    /* There is one for each block that the head lists. This is NULL until the head is loaded. */
    struct loaded_block *blocks;
    uint64_t fetched_bytes;
};

struct index_source {
    struct store *store;
    struct key key;
    uint64_t size;
    struct frame head;
    const struct buffer *bytes; /* If this is not NULL, it holds the index, and nothing is fetched. */
};

/*
 * Fetches the head unless it is already loaded. With `whole`, or if the index is small, the blocks come with
 * it.
 */
s3ckpt_status index_load(struct loaded_index *index, const struct index_source *source, bool whole,
                         const struct call *call);
/* Fetches `count` blocks from `first` in one request. */
s3ckpt_status index_load_blocks(struct loaded_index *index, const struct index_source *source, size_t first,
                                size_t count, const struct call *call);
void index_unload(struct loaded_index *index);

/* Finds the record of an entry. The block that index_head_find gives for the name must be loaded. */
bool index_find(const struct loaded_index *index, const char *name, struct record *record);

#endif
