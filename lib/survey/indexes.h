/* One writer's index in memory: its head, and those of its blocks that have been fetched. */
#ifndef SURVEY_INDEXES_H
#define SURVEY_INDEXES_H

#include "format/index.h"
#include "store/store.h"

struct loaded_block {
    bool loaded;
    struct buffer content;
    ARRAY(const char *) records; /* where each starts, which is at its name */
};

/* Not loaded when zeroed. */
struct loaded_index {
    struct index_head head;
    struct loaded_block *blocks; /* one for each of the head's; NULL until that is loaded */
    uint64_t fetched_bytes;
};

struct index_source {
    struct store *store;
    const char *key;
    uint64_t size;
    struct frame head;
};

/* Fetches the head unless it is there. With `whole`, or if the index is small, the blocks come with it. */
s3ckpt_status index_load(struct loaded_index *index, const struct index_source *source, bool whole,
                         const struct call *call);
/* Fetches `count` blocks from `first` in one request. */
s3ckpt_status index_load_blocks(struct loaded_index *index, const struct index_source *source, size_t first,
                                size_t count, const struct call *call);
void index_unload(struct loaded_index *index);

/* Looks in the block that index_head_find gives, which must be loaded. */
bool index_find(const struct loaded_index *index, const char *name, struct record *record);

#endif
