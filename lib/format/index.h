/*
 * Each writer stores an index: a head frame, then blocks of records sorted by name. Each block is a frame
 * that can be fetched alone. A record lists the boxes of one entry that the writer stored, and their chunks.
 */
#ifndef FORMAT_INDEX_H
#define FORMAT_INDEX_H

#include "base/size.h"
#include "codec/codec.h"
#include "codec/digest.h"
#include "format/feature.h"
#include "format/keys.h"
#include "format/wire.h"

/* A chunk holds the next `raw_size` bytes of a piece, in row-major order. */
struct chunk {
    uint64_t offset;
    uint32_t object, stored_size, raw_size;
    uint32_t crc32c; /* The checksum covers the raw bytes, not the stored ones. */
    enum codec codec;

    /* Only an incremental index sets these. */
    uint32_t base; /* The object belongs to this one of the index's bases, or with 0 to the writer. */
    struct wire differences; /* These turn what is stored into the raw bytes, the oldest first. */
    struct digest digest;
};

/* A layer is a stored part of a chunk. Layer 0 decodes on its own, and the others are its differences. */
struct layer {
    uint64_t offset;
    uint32_t base, object, stored_size;
    uint32_t crc32c_before; /* A difference applies to bytes with this checksum. */
};

/* A base is one writer of an earlier save, whose data objects hold layers of this writer's chunks. */
struct index_base {
    const char *name, *save;
    struct writer_id writer;
    const uint64_t *object_sizes;
    size_t object_count;
};

/* A piece is a stored box. `chunks` holds those of its chunk records that are yet to be read. */
struct piece {
    struct box box;
    uint64_t bytes_left, chunk_end;
    size_t item_size;
    struct wire chunks;
};

/* Terms say what happens to copies of a box that differ. The numbers are stored; higher is stricter. */
enum terms {
    TERMS_KEEP = 2,  /* Every copy is kept. The first release wrote 0 or 1, and ended the claim there. */
    TERMS_FIRST,     /* Only replica 0 is kept. */
    TERMS_FAIL,      /* The save fails, unless a setting allows the difference. */
    TERMS_MUST_MATCH /* The save fails, whatever the settings. */
};

/* A claim states that a writer holds a copy of a replicated box. The commit compares the claims. */
struct claim {
    uint64_t digest, samples; /* These are checksums of all bytes and of samples, or 0 if not taken. */
    enum terms terms;
    uint64_t stored_bytes; /* So many of the box's bytes lie in this writer's pieces. */
    struct piece copy;     /* This is the box. It has chunks only if the writer stored its copy here. */
};

enum {
    RECORD_PER_RANK = 1,
    RECORD_LOOSE = 2 /* The entry is no tensor, and copies may differ even in length. */
};

struct record {
    const char *name;
    struct form form;
    unsigned flags;
    struct wire claims, pieces;
};

/* ---- Writing ---- */

/* A zeroed builder is empty. */
struct index_builder {
    struct buffer directory, blocks, block, claims, pieces, chunks, differences;
    uint64_t block_count, chunk_end;
    bool incremental; /* Set this first, if the summary will name that feature. */
};

/*
 * Build from the inside out: add differences, then their chunk, then the piece or claim that owns the chunks,
 * and after all of an entry's claims and pieces add its record. Add records in ascending order of name.
 */
void index_add_difference(struct index_builder *builder, const struct layer *difference);
void index_add_chunk(struct index_builder *builder, const struct chunk *chunk);
void index_add_piece(struct index_builder *builder, int ndim, const struct box *box);
void index_add_claim(struct index_builder *builder, int ndim, const struct claim *claim);
s3ckpt_status index_add_record(struct index_builder *builder, const char *name, const struct form *form,
                               unsigned flags, s3ckpt_error *error);

struct index_summary {
    int64_t step;
    uint32_t world_size;
    uint64_t upload_micros;
    const uint64_t *object_sizes;
    size_t object_count;
    unsigned features;              /* This writer's entries use these features. */
    const struct index_base *bases; /* Chunks number these from 1. */
    size_t base_count;
};

s3ckpt_status index_finish(struct index_builder *builder, const struct index_summary *summary,
                           struct buffer *out, struct frame *head, s3ckpt_error *error);
void index_builder_free(struct index_builder *builder);

/* ---- Reading ---- */

struct index_block {
    const char *first_name;
    uint64_t offset;
    struct frame frame;
};

struct index_head {
    struct index_summary summary;
    ARRAY(struct index_block) blocks;
    ARRAY(uint64_t) object_sizes, base_object_sizes;
    ARRAY(struct index_base) bases;
    struct buffer content;
};

/* `stored` is the start of an index of `index_size` bytes. Free the head even if this fails. */
s3ckpt_status index_head_parse(const void *stored, struct frame frame, uint64_t index_size,
                               struct index_head *head, s3ckpt_error *error);
void index_head_free(struct index_head *head);
/* Returns the only block that can hold the name, or NULL. */
const struct index_block *index_head_find(const struct index_head *head, const char *name);

/* Each of these returns false at the end of its input, or at a fault, which sets the input's `bad`. */
bool index_next_record(struct wire *block, struct record *record);
bool index_next_claim(struct record *record, struct claim *claim);
bool index_next_piece(struct record *record, struct piece *piece);
/* This also checks that chunks hold whole elements, add up to the box, and lie within their objects. */
bool index_next_chunk(struct piece *piece, const struct index_summary *summary, struct chunk *chunk);
/* Takes the next from a copy of a chunk's `differences`, which index_next_chunk has checked. */
bool index_next_difference(struct wire *differences, struct layer *difference);
/* Gives the chunk's layer of this number, or returns false if it has fewer. */
bool chunk_layer(const struct chunk *chunk, size_t number, struct layer *layer);

#endif
