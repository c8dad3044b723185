/*
 * Carries out a plan beside other deleters, pins and commits, and may be killed at any instant:
 *
 * 1. Mark each dropped save.
 * 2. List again. Spare what is now pinned or has a new manifest, and what was dropped in favour of a
 *    checkpoint that is now marked, changed or gone.
 * 3. Delete the replaced manifests, then the highest, then the objects, and the marks last. A spared save
 *    loses only our own mark, and stale ones.
 *
 * A pin and a commit also write first and then look, so of two that race, at least one sees the other.
 *
 * In a store that is too full for even an empty mark, it takes one slot at a time, and tries the marks anew
 * for each. Where they are still refused, retain/unmarked.h stands in for them.
 */
#ifndef RETAIN_ERASE_H
#define RETAIN_ERASE_H

#include "retain/plan.h"
#include "root.h"

/* Sets `erased` on the saves that went, also when it fails, and a new verdict on those that it spared. */
s3ckpt_status erase_dropped(s3ckpt_root *root, slot_list *slots, const struct call *call);

/* A mark holds the URL that it was written to. */
s3ckpt_status mark_was_made_here(struct store *store, const char *key, bool *here, const struct call *call);

#endif
