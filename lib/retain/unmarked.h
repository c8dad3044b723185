/*
 * Deleting a checkpoint's manifest in a store that is too full for a mark.
 *
 * A pin writes itself and then looks for the manifest. This deletes the manifest and then looks for a pin, so
 * one of the two still sees the other, and a pin that got there first has the manifest put back. That takes a
 * store which refused an empty mark and then accepted a pin. The checkpoint is then absent for a moment, and
 * stays so if this process dies or cannot write. No protocol avoids that without a write, since a pin can see
 * nothing of a deleter before its first delete.
 */
#ifndef RETAIN_UNMARKED_H
#define RETAIN_UNMARKED_H

#include "retain/slot.h"

/* Deletes the manifest of the slot's head. The objects may follow if this succeeds and *pinned is false. */
s3ckpt_status unmarked_delete_manifest(struct store *store, const struct slot *slot, bool *pinned,
                                       const struct call *call);

#endif
