/*
 * Each writer stores an index: a head frame, then blocks of records sorted by name. Each block is a frame
 * that can be fetched alone. A record lists the boxes of one entry that the writer stored, and their chunks.
 */
#ifndef FORMAT_INDEX_H
#define FORMAT_INDEX_H

#include "base/size.h"
#include "codec/codec.h"
#include "format/feature.h"
#include "format/wire.h"

/* A chunk holds the next `raw_size` bytes of a piece, in row-major order. */
struct chunk {
    uint64_t offset;
    uint32_t object, stored_size, raw_size;
    uint32_t crc32c; /* The checksum covers the raw bytes, not the stored ones. */
    enum codec codec;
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
    struct buffer directory, blocks, block, claims, pieces, chunks;
    uint64_t block_count, chunk_end;
};

/*
 * Build from the inside out: add chunks, then the piece or claim that owns them, and after all of an entry's
 * claims and pieces add its record. Add records in ascending order of name.
 */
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
    unsigned features; /* This writer's entries use these features. */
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
    ARRAY(uint64_t) object_sizes;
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

#endif
