/*
 * The eraser carries out a plan. It is safe beside other deleters, pins and commits, and may be killed at any
 * instant. It takes three steps.
 *
 * First it marks each dropped save. Then it lists the folders again, and spares what is now pinned or has a
 * new manifest, and what was dropped in favour of a checkpoint that is now marked, changed or gone. Last it
 * deletes the replaced manifests, then the highest, then the objects, and then the marks. A spared save loses
 * only our own mark, and stale ones.
 *
 * Where a save may be the base of an incremental checkpoint, the second step looks at the whole root, and
 * also spares what is now held or needed. In the third, a base loses its manifests after its dependents.
 *
 * A pin, a hold and a commit also write first and then list, so of two that race, at least one sees the
 * other.
 *
 * In a store that is too full for even an empty mark, the eraser takes one folder at a time, and tries the
 * marks anew for each. Where they are still refused, it goes on as retain/unmarked.h describes.
 */
#ifndef RETAIN_ERASE_H
#define RETAIN_ERASE_H

#include "retain/plan.h"
#include "series/series.h"

/*
 * Deletes the dropped saves. Even if it fails, it sets `erased` on those that went, and a new verdict on
 * those that it spared.
 */
s3ckpt_status erase_dropped(struct series *series, summary_list *folders, const struct call *call);

/* Tells whether a mark was written to this very URL, rather than copied in. */
s3ckpt_status mark_was_made_here(struct store *store, const char *key, bool *here, const struct call *call);

#endif
