/* These functions look at the saves that an incremental checkpoint needs. */
#ifndef SERIES_NEEDS_H
#define SERIES_NEEDS_H

#include "series/folder.h"
#include "series/series.h"

/* A standing is what a listing tells about a save that is needed. */
struct standing {
    uint64_t data_bytes;
    bool committed, flagged, marked;
};

/* Lists the folder of each need, and fills as many standings. Marks from before `marks_since_ms` do not
 * count. */
s3ckpt_status needs_list(struct series *series, const struct need *needs, size_t count,
                         int64_t marks_since_ms, struct standing *standings, const struct call *call);

/* Fails with S3CKPT_NOT_FOUND if the need lacks data, and with S3CKPT_DAMAGED if a reader has flagged it. */
s3ckpt_status need_check(struct series *series, const struct need *need, const struct standing *standing,
                         s3ckpt_error *error);

/*
 * Tells whether a deleter has marked the need, or taken its manifest. If neither, every deleter that is yet
 * to mark it will see what was written before this call. That also guards all that it needs in turn.
 */
s3ckpt_status need_look_for_deleters(struct series *series, const struct need *need, int64_t marks_since_ms,
                                     struct standing *standing, const struct call *call);

#endif
