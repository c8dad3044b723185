/* These functions compare the writers' claims on the replicated boxes of one entry. They do no I/O. */
#ifndef COMMIT_REPLICAS_H
#define COMMIT_REPLICAS_H

#include "format/catalog.h"
#include "format/index.h"

/* This grows with the number of distinct boxes, however many ranks hold each. */
typedef ARRAY(struct replica_tally) tally_list;

/* Add the claims in the order of the writers. Returns false if memory runs out. */
bool replicas_add(tally_list *replicas, const struct form *form, const struct claim *claim, uint32_t rank);

struct replica_verdict {
    enum difference difference;
    uint32_t ranks[2]; /* The copies of these two ranks differ. */
};

/*
 * Fails with S3CKPT_MISMATCH if copies that must match cannot be compared. Call it before checking the
 * tiling, which such copies may break too.
 */
s3ckpt_status replicas_comparable(tally_list *replicas, const char *name, s3ckpt_error *error);
/*
 * Decides what becomes of copies that differ, once the entry's pieces are known to tile it. Fails with
 * S3CKPT_MISMATCH for a difference that must fail the save.
 */
s3ckpt_status replicas_judge(const tally_list *replicas, const char *name, struct replica_verdict *verdict,
                             s3ckpt_error *error);

#endif
