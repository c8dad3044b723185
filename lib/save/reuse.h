/*
 * An incremental save finds its chunks by their digests in this rank's index of the checkpoint before it.
 * The commit thread sets that up, and the encoders then only read it.
 */
#ifndef SAVE_REUSE_H
#define SAVE_REUSE_H

#include "commit/commit.h"
#include "format/limits.h"
#include "series/indexes.h"

/* This is what a root remembers of its last incremental commit, so that the next save need not fetch it. */
struct last_commit {
    struct head head;
    struct receipt receipt;
    struct buffer index, manifest; /* Only the rank that published has the manifest. */
};

/* Takes the index and the manifest over from a commit that has succeeded. */
void last_commit_take(struct last_commit *last, struct commit *commit, const struct receipt *receipt);
void last_commit_free(struct last_commit *last);

/* It finds nothing when zeroed. */
struct reuse {
    struct loaded_index index;
    /* The chunks of that index number their bases like this. The first is the previous save itself. */
    struct index_base bases[LIMIT_BASES + 1];
    ARRAY(struct chunk) chunks; /* These may be used, and are sorted by digest. */
};

/* Loads what the commit's choice of bases allows. After a failure, the reuse finds nothing. */
s3ckpt_status reuse_load(struct reuse *reuse, const struct commit *commit, const struct last_commit *last,
                         const struct call *call);
void reuse_free(struct reuse *reuse);

/* Returns a stored chunk of this size and digest, or NULL. */
const struct chunk *reuse_find(const struct reuse *reuse, const struct digest *digest, size_t size);

/* This numbers the bases that a new index uses, as it first meets them. It is empty when zeroed. */
struct used_bases {
    struct index_base items[LIMIT_BASES];
    size_t count;
    uint32_t numbers[LIMIT_BASES + 1];
};

/*
 * Adds a chunk to the index that lies where `old` does. If `fresh` has stored bytes, they are one more
 * difference.
 */
void reuse_add_chunk(const struct reuse *reuse, const struct chunk *old, const struct chunk *fresh,
                     struct used_bases *used, struct index_builder *builder);

#endif
