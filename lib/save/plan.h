/*
 * What one rank will store and compare, cut into slices and packed into batches that each fit a staging
 * block. It is made on the calling thread and shares nothing with the state but the memory that it names.
 */
#ifndef SAVE_PLAN_H
#define SAVE_PLAN_H

#include "pipeline/workers.h"
#include "save/role.h"
#include "state/scalar.h"

/* Batches come in this order. s3ckpt_save waits for the first two, and s3ckpt_fence for the rest. */
enum phase { PHASE_DEVICE_NOW, PHASE_HOST, PHASE_DEVICE, PHASE_CALLBACKS, PHASE_COUNT };

/* One item of the state, and this rank's part in saving it. */
struct holding {
    struct item item;
    char text[SCALAR_TEXT_SIZE];
    int device;
    enum phase phase;
    struct role role;
    size_t first_chunk, chunk_count; /* among the slices; its probe, if it has one, comes just before */
    size_t first_scan, scan_count;
};

struct slice {
    const struct holding *holding;
    bool probe; /* the whole of the role's probe; else a chunk of its piece */
    int64_t start;
    size_t block_offset;
    struct chunk chunk;
    const char *bytes; /* once captured; once encoded, the stored ones */
    uint32_t stored_crc32c;
    uint64_t crc64; /* of the raw bytes, if the role needs it */
};

/* A stretch of a box on the host that is checksummed where it lies, and takes no staging memory. */
struct scan {
    struct task task;
    s3ckpt_job *job;
    const struct holding *holding;
    int64_t start;
    size_t size;
    size_t before_batch; /* it is started ahead of this one */
    uint64_t crc64;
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
    ARRAY(struct scan) scans;
    size_t early_batches;            /* those of the first two phases */
    uint64_t bytes;                  /* that it stores */
    uint64_t devices, early_devices; /* a bit each */
    unsigned features;               /* that the state says it uses */
};

/* Free the plan whatever happens. */
s3ckpt_status save_plan_make(struct save_plan *plan, const s3ckpt_state *state, struct devices *devices,
                             const s3ckpt_options *options, size_t block_size, s3ckpt_error *error);
void save_plan_free(struct save_plan *plan);

/* Once every slice is encoded and placed, and every scan has ended. */
s3ckpt_status save_plan_write_index(const struct save_plan *plan, const struct index_summary *summary,
                                    struct buffer *out, struct frame *head, s3ckpt_error *error);

#endif
