/*
 * A restore would need a round trip each for the manifest, the catalog, the indexes and the small values,
 * since each tells where the next is. One listing of the folder names them all, so for a checkpoint of a few
 * ranks they are fetched together, and kept in memory. A save puts its small values at the front of its data
 * for this.
 *
 * This is only a cache. No key is ever written with two contents, and all that is read from it is checked as
 * usual. Whatever it fails to fetch is later read from the store.
 */
#ifndef RESTORE_READ_AHEAD_H
#define RESTORE_READ_AHEAD_H

#include "series/choose.h"

struct read_ahead;

/* True if a restore on this many ranks should read ahead. */
bool read_ahead_pays(const struct series *series, int world_size);

/* Begins to fetch in the background. It returns NULL if memory runs out. */
struct read_ahead *read_ahead_start(struct series *series, const struct guess *guess, struct cancel *cancel);
/* It may wait to see which guess was taken. This and read_ahead_free accept NULL. */
bool read_ahead_is_for(struct read_ahead *ahead, const char *name);
/*
 * Waits for the fetches, and adds them to `traffic`. Returns a store that has only `get`, `load` and
 * `forget`, and that asks the series' own store for whatever it lacks.
 */
struct store *read_ahead_finish(struct read_ahead *ahead, struct traffic *traffic);
void read_ahead_free(struct read_ahead *ahead);

#endif
