/*
 * These functions record the damage that readers find. A prune reads no tensor data, so a reader that meets a
 * bad index or chunk leaves a flag, the empty object NAME/damaged-SAVE. No pruner counts a flagged checkpoint
 * among those that it keeps, but readers ignore flags. A series remembers the flags that it could not write.
 *
 * Any thread may call these. None of them fails, since the caller has a result of its own to report.
 */
#ifndef SERIES_DAMAGE_H
#define SERIES_DAMAGE_H

#include "format/catalog.h"
#include "series/series.h"

/* Flags the checkpoint, unless a listing shows the damage anyway: a missing object may yet be copied in. */
void damage_flag(struct series *series, const char *name, const struct manifest *manifest,
                 const struct catalog *catalog, const struct call *call);
/* Takes the flag away from a checkpoint that has passed a full check. */
void damage_clear(struct series *series, const char *name, const char *save, const struct call *call);

/* True if this process found the save damaged and could not write its flag. */
bool damage_is_remembered(struct series *series, const char *name, const char *save);
/* Writes the flag, and remembers it if that fails. */
void damage_write(struct series *series, const char *name, const char *save, const struct call *call);
/* Frees the remembered flags when the root closes. */
void damage_forget_all(struct series *series);

#endif
