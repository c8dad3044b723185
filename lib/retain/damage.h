/*
 * What readers have found out about damage. A prune reads no tensor data, so a reader that meets a bad index
 * or chunk leaves a flag, the empty object NAME/damaged-SAVE, and no pruner counts a flagged checkpoint.
 * Readers themselves ignore flags. A root remembers the flags that it could not write.
 *
 * Any thread may call these. None fails, since the caller has a result of its own to report.
 */
#ifndef RETAIN_DAMAGE_H
#define RETAIN_DAMAGE_H

#include "format/catalog.h"
#include "root.h"

/* Flags the checkpoint, unless a listing shows the damage anyway: a missing object may yet be copied in. */
void damage_flag(s3ckpt_root *root, const char *name, const struct manifest *manifest,
                 const struct catalog *catalog, const struct call *call);
/* Takes the flag away from a checkpoint that has passed a full check. */
void damage_clear(s3ckpt_root *root, const char *name, const char *save, const struct call *call);

/* Whether the root has an unwritten flag for this save. */
bool damage_is_remembered(s3ckpt_root *root, const char *name, const char *save);
/* Tries again to write the flag, and remembers it if that fails. */
void damage_write(s3ckpt_root *root, const char *name, const char *save, const struct call *call);
/* Frees the root's memory of flags, as it closes. */
void damage_forget_all(s3ckpt_root *root);

#endif
