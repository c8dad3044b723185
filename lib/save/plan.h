/*
 * What one rank will store and sample, cut into slices and packed into batches that each fit a staging block.
 * It is made on the calling thread and shares nothing with the state but the memory that it names.
 */
#ifndef SAVE_PLAN_H
#define SAVE_PLAN_H

#include "format/index.h"
#include "state/scalar.h"

/* Batches come in this order. s3ckpt_save waits for the first two, and s3ckpt_fence for the rest. */
enum phase { PHASE_DEVICE_NOW, PHASE_HOST, PHASE_DEVICE, PHASE_CALLBACKS, PHASE_COUNT };

/* One item of the state, and this rank's part in saving it. */
struct holding {
    struct item item;
    char text[SCALAR_TEXT_SIZE];
    int device;
    enum phase phase;
    bool stores, claims, loose;
    struct box piece;                              /* what it stores */
    size_t first_slice, sample_count, chunk_count; /* its samples come first */
};

struct slice {
    const struct holding *holding;
    bool sample; /* of the held box, and only checksummed; else a chunk of the piece */
    int64_t start;
    size_t block_offset;
    struct chunk chunk;
    const char *bytes; /* once captured; once encoded, the stored ones */
    uint32_t stored_crc32c;
};

struct batch_plan {
    size_t first_slice, slice_count, size;
    int device;
    enum phase phase;
};

struct save_plan {
    ARRAY(struct holding) holdings; /* sorted by name */
    ARRAY(struct slice) slices;
    ARRAY(struct batch_plan) batches;
    size_t early_batches;            /* those of the first two phases */
    uint64_t bytes;                  /* that it stores */
    uint64_t devices, early_devices; /* a bit each */
    unsigned features;               /* that the state says it uses */
};

/* Free the plan whatever happens. */
s3ckpt_status save_plan_make(struct save_plan *plan, const s3ckpt_state *state, struct devices *devices,
                             int world_size, size_t block_size, s3ckpt_error *error);
void save_plan_free(struct save_plan *plan);

const struct box *slice_box(const struct slice *slice);

/* Once every slice is encoded and placed. */
s3ckpt_status save_plan_write_index(const struct save_plan *plan, const struct index_summary *summary,
                                    struct buffer *out, struct frame *head, s3ckpt_error *error);

#endif
