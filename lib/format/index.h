/*
 * One writer's index: a head frame, then blocks of records sorted by name, each a frame that can be fetched
 * alone. A record tells, for one entry, the pieces (boxes) that the writer stored and their chunks.
 */
#ifndef FORMAT_INDEX_H
#define FORMAT_INDEX_H

#include "base/size.h"
#include "codec/codec.h"
#include "format/feature.h"
#include "format/wire.h"

/* The next `raw_size` bytes of a piece in row-major order. */
struct chunk {
    uint64_t offset;
    uint32_t object, stored_size, raw_size;
    uint32_t crc32c; /* of the raw bytes */
    enum codec codec;
};

/* A stored box, with its chunks that are yet to be read. */
struct piece {
    struct box box;
    uint64_t bytes_left, chunk_end;
    size_t item_size;
    struct wire chunks;
};

/* What becomes of copies of a box that differ. The numbers are stored, and each is stricter than the last. */
enum terms {
    TERMS_KEEP = 2,  /* each is kept; 0 and 1 mark the claims of the first release, which say no more */
    TERMS_FIRST,     /* only replica 0 is kept */
    TERMS_FAIL,      /* the save fails, which a setting can change */
    TERMS_MUST_MATCH /* the save fails */
};

/* A writer's word that it holds a copy of a box that other ranks may hold too. */
struct claim {
    uint64_t digest, samples; /* checksums of all its bytes and of samples of them, or 0 if not taken */
    enum terms terms;
    uint64_t stored_bytes; /* of the box, that lie in this writer's pieces */
    struct piece copy;     /* the box, which has chunks only if the writer stored its copy with the claim */
};

enum {
    RECORD_PER_RANK = 1,
    RECORD_LOOSE = 2 /* not a tensor, and copies may differ even in length: the catalog lists the first */
};

struct record {
    const char *name;
    struct form form;
    unsigned flags;
    struct wire claims, pieces;
};

/* ---- Writing ---- */

/* Empty when zeroed. */
struct index_builder {
    struct buffer directory, blocks, block, claims, pieces, chunks;
    uint64_t block_count, chunk_end;
};

/*
 * Add chunks, then the piece or claim that they belong to; a record's claims and pieces, then the record.
 * Names must ascend.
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
    unsigned features; /* that this writer's entries use */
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

/* `stored` is the front of an index of `index_size` bytes. Free the head whatever happens. */
s3ckpt_status index_head_parse(const void *stored, struct frame frame, uint64_t index_size,
                               struct index_head *head, s3ckpt_error *error);
void index_head_free(struct index_head *head);
/* The only block that can hold the name, or NULL. */
const struct index_block *index_head_find(const struct index_head *head, const char *name);

/* Each is false at the end of its input, and at a fault, which sets `bad` there. */
bool index_next_record(struct wire *block, struct record *record);
bool index_next_claim(struct record *record, struct claim *claim);
bool index_next_piece(struct record *record, struct piece *piece);
/* A piece's chunks hold whole elements and add up to its box, and each lies within its object. */
bool index_next_chunk(struct piece *piece, const struct index_summary *summary, struct chunk *chunk);

#endif
