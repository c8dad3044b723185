/*
 * The chunks of a read plan that replicas want too, packed into parcels of one staging block each. Ranks that
 * want the same chunks pack them alike, whatever the order and layout of their states.
 */
#ifndef RESTORE_PARCELS_H
#define RESTORE_PARCELS_H

#include "restore/plan.h"
#include "restore/stage.h"

struct parcel_read {
    struct read read;
    size_t at;   /* of the raw chunk in its parcel */
    bool repeat; /* of the chunk before, for another box */
};

/* Empty when zeroed. */
struct parcels {
    ARRAY(struct parcel_read) reads;
    ARRAY(size_t) ends; /* of each parcel's reads */
    size_t largest;
    uint64_t fingerprint;
};

bool read_is_replicated(const struct read_plan *plan, const struct read *read);

/* False if memory runs out. Free them whatever happens. */
bool parcels_pack(struct parcels *parcels, const struct read_plan *plan, size_t capacity);
void parcels_free(struct parcels *parcels);

/* Fetches, decodes and checks `count` parcels from `first`, each into its block. */
s3ckpt_status parcels_fetch(const struct parcels *parcels, s3ckpt_checkpoint *checkpoint,
                            const struct read_plan *plan, size_t first, size_t count, char *const *blocks,
                            const struct call *call);

/*
 * Checks a parcel against this rank's own index and fills the state from it. `bytes` lies in the stage's
 * block. *placed is the size of the chunks.
 */
s3ckpt_status parcel_place(const struct parcels *parcels, const struct read_plan *plan, size_t number,
                           const char *bytes, struct stage *stage, uint64_t *placed, s3ckpt_error *error);

#endif
