/*
 * A save's plan says what one rank will store and compare. That is cut into slices, which are packed into
 * batches that each fit a staging block. The plan is made on the trainer's thread. It copies what it needs
 * from the state, apart from the tensors' memory.
 */
#ifndef SAVE_PLAN_H
#define SAVE_PLAN_H

#include "engine/engine.h"
#include "save/reuse.h"
#include "save/role.h"
#include "state/scalar.h"

/*
 * Apart from small values, batches come in this order. s3ckpt_save waits for the first two, and s3ckpt_fence
 * for the rest. All the memory of a GPU that lends spare memory comes last, since its copies may be left to
 * drain.
 */
enum phase { PHASE_DEVICE_NOW, PHASE_HOST, PHASE_DEVICE, PHASE_CALLBACKS, PHASE_SPARE, PHASE_COUNT };

/* A source is one item of the state, with this rank's part in saving it. */
struct source {
    struct item item;
    char text[SCALAR_TEXT_SIZE];
    int device;
    enum phase phase;
    struct save_role role;
    const struct source *tied_to; /* If this is set, the source shares that one's role, chunks and scans. */
    /* These locate its chunks among the slices. Its probe, if it has one, comes just before them. */
    size_t first_chunk, chunk_count;
    size_t first_scan, scan_count;
};

struct slice {
    const struct source *source;
    bool probe; /* The slice is the source's whole probe, rather than a chunk of its piece. */
    int64_t start;
    size_t block_offset;
    struct chunk chunk;
    /* This points to the raw bytes once they are captured, and to the stored bytes once they are encoded. */
    const char *bytes;
    uint32_t stored_crc32c;
    uint64_t crc64; /* This is the checksum of the raw bytes, if the role needs it. */
    /* If this is set, the chunk builds on that earlier one, and its own stored bytes, if any, are a
     * difference. */
    const struct chunk *reused;
    struct shadow *shadow;
};

/* A scan checksums part of a box in host memory where it lies, and so takes no staging memory. */
struct scan {
    struct task task;
    s3ckpt_job *job;
    const struct source *source;
    int64_t start;
    size_t size;
    size_t before_batch; /* The scan is started just before this batch. */
    uint64_t crc64;
};

struct batch_plan {
    size_t first_slice, slice_count, size;
    int device;
    enum phase phase;
};

struct save_plan {
    ARRAY(struct source) sources; /* These are sorted by name. */
    ARRAY(struct slice) slices;
    ARRAY(struct batch_plan) batches;
    ARRAY(struct scan) scans;
    size_t early_batches;            /* This many batches belong to the first two phases. */
    uint64_t bytes;                  /* This rank stores this many bytes, before compression. */
    uint64_t devices, early_devices; /* These have one bit for each GPU. */
    unsigned features;               /* The state or its chunks use these format features. */
};

/* `spare_device` is the GPU that lends spare memory, or DEVICE_HOST. Free the plan whatever happens. */
s3ckpt_status save_plan_make(struct save_plan *plan, const s3ckpt_state *state, const struct engine *engine,
                             int spare_device, bool incremental, s3ckpt_error *error);
void save_plan_free(struct save_plan *plan);

/* Writes the rank's index. Call it once every slice has been encoded and placed, and every scan has ended. */
s3ckpt_status save_plan_write_index(const struct save_plan *plan, const struct reuse *reuse,
                                    struct index_summary summary, struct buffer *out, struct frame *head,
                                    s3ckpt_error *error);

#endif
