/*
 * The chunks of a read plan that other ranks want too are packed into packets, each of which fits a staging
 * block. Ranks that want the same chunks pack them alike, whatever the order and layout of their states.
 */
#ifndef RESTORE_PACKETS_H
#define RESTORE_PACKETS_H

#include "restore/plan.h"
#include "restore/staging.h"

struct packet_read {
    struct read read;
    size_t at;   /* The raw chunk lies at this offset in its packet. */
    bool repeat; /* This is the same chunk as the one before, wanted for another box. */
};

/* It is empty when zeroed. */
struct packets {
    ARRAY(struct packet_read) reads;
    ARRAY(size_t) ends; /* Each packet's reads end at this index. */
    size_t largest;
    uint64_t fingerprint;
};

/* Other ranks want a chunk because they hold other columns of its rows, or because they are replicas. */
enum sharing { SHARED_BY_SLICES, SHARED_BY_REPLICAS, NOT_SHARED };

enum sharing read_sharing(const struct read_plan *plan, const struct read *read);

/* Returns false if memory runs out. Free the packets whatever happens. */
bool packets_pack(struct packets *packets, const struct read_plan *plan, enum sharing sharing,
                  size_t capacity);
void packets_free(struct packets *packets);

/* Fetches, decodes and checks `count` packets from `first`, each into its block. */
s3ckpt_status packets_fetch(const struct packets *packets, s3ckpt_checkpoint *checkpoint,
                            const struct read_plan *plan, size_t first, size_t count, char *const *blocks,
                            const struct call *call);

/*
 * Checks a packet against this rank's own index, and fills the state from it. `bytes` must come from
 * staging_room. It sets *placed to the size of the chunks.
 */
s3ckpt_status packet_place(const struct packets *packets, const struct read_plan *plan, size_t number,
                           const char *bytes, struct staging *staging, uint64_t *placed, s3ckpt_error *error);

#endif
