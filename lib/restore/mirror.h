/*
 * A mirror is a follower's copy of the raw chunks that it reads. Every read of the follower's checkpoint
 * first brings its chunks in the mirror up to date, fetching only what they lack, and is then served from
 * there.
 *
 * Differences apply to whole chunks, of which a rank with another sharding holds only a part. So they are
 * applied here and never to the caller's memory, which may also lie on a GPU, or be changed by its owner.
 */
#ifndef RESTORE_MIRROR_H
#define RESTORE_MIRROR_H

#include "base/table.h"
#include "restore/plan.h"

struct mirror_slot {
    struct slab *slab; /* This is NULL while the slot has no memory. */
    char *raw;
    uint64_t round; /* The bytes are those of this round's checkpoint. It is 0 while they are undefined. */
    uint32_t crc32c;
    struct digest digest, settled;
};

/* A zeroed mirror is empty. Raise `round` for each checkpoint. */
struct mirror {
    char *folder; /* The chunks lie in nameless files here, or with NULL in memory. The mirror frees it. */
    uint64_t round;
    struct table places; /* This numbers the slots. */
    ARRAY(struct mirror_slot) slots;
};

void mirror_free(struct mirror *mirror);

/* Brings the plan's chunks up to date in the checkpoint's mirror. */
s3ckpt_status mirror_update(s3ckpt_checkpoint *checkpoint, const struct read_plan *plan,
                            const struct call *call);
/* Does that, and fills the plan's targets. GPU copies have ended when it returns. */
s3ckpt_status mirror_read(s3ckpt_checkpoint *checkpoint, const struct read_plan *plan,
                          const struct call *call);

/* Adds the name of each entry that this round has read, and that is not as it was at the last mirror_settle.
 */
s3ckpt_status mirror_changes(const struct mirror *mirror, struct table *names, s3ckpt_error *error);
/* Ends a round that succeeded, and drops the chunks that it has not read. */
void mirror_settle(struct mirror *mirror);

#endif
