/*
 * This deletes a checkpoint's manifest in a store that is too full for a mark. Pinning writes the pin and
 * then looks for the manifest. This deletes the manifest and then looks for a pin, so one of the two still
 * sees the other. If a pin got there first, the manifest is put back.
 *
 * That can only happen in a store that refused an empty mark and then accepted a pin. The checkpoint is then
 * absent for a moment, and stays so if this process dies or cannot write. No protocol avoids that without a
 * write, since pinning can see nothing of a deleter before its first delete.
 */
#ifndef RETAIN_UNMARKED_H
#define RETAIN_UNMARKED_H

#include "retain/summary.h"

/*
 * Deletes the manifest of the folder's checkpoint. Its objects may be deleted if this succeeds and *pinned is
 * false.
 */
s3ckpt_status unmarked_delete_manifest(struct store *store, const struct folder_summary *summary,
                                       bool *pinned, const struct call *call);

#endif
