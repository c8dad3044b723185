/* Compares the writers' claims on the replicated boxes of one entry. It does no I/O. */
#ifndef COMMIT_REPLICAS_H
#define COMMIT_REPLICAS_H

#include "format/catalog.h"
#include "format/index.h"

/* Empty when zeroed. Its size follows the number of distinct boxes, however many ranks hold each. */
struct replicas {
    ARRAY(struct tally) boxes;
};

/* Claims come in the order of the writers. False if memory runs out. */
bool replicas_add(struct replicas *replicas, const struct form *form, const struct claim *claim,
                  uint32_t rank);

struct verdict {
    enum difference difference;
    uint32_t ranks[2]; /* two whose copies differ */
};

/* S3CKPT_MISMATCH if copies that must match cannot be compared. Their pieces may then not tile it either. */
s3ckpt_status replicas_comparable(struct replicas *replicas, const char *name, s3ckpt_error *error);
/* After that, for an entry whose pieces tile it. S3CKPT_MISMATCH for a difference that must fail the save. */
s3ckpt_status replicas_judge(const struct replicas *replicas, const char *name, struct verdict *verdict,
                             s3ckpt_error *error);
void replicas_free(struct replicas *replicas);

#endif
