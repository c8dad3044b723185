/*
 * A series is the checkpoints that one name template gives in one store, with this launch's place among them.
 * The code in series/ finds and reads checkpoints, that in commit/ adds one, and that in retain/ deletes
 * them. None of it talks to other ranks.
 *
 * Any thread may use a series. Only saves and restores move its position, and they never run at once.
 */
#ifndef SERIES_SERIES_H
#define SERIES_SERIES_H

#include "engine/workers.h"
#include "format/keys.h"
#include "store/store.h"

struct series {
    /* These do not change once the root is open. */
    struct store *store;
    struct workers *network; /* Requests run side by side on these threads. */
    struct log *log;
    double timeout_seconds;
    char name_template[NAME_SIZE];
    const s3ckpt_policy *policy; /* It is applied after each commit, unless it is NULL. */
    const char *run_id;

    /* These give this launch's position in the series. */
    atomic_int_least64_t timeline; /* Saves go to it. It only rises, and is 0 until one is chosen. */
    /* This is the step last committed if it became the latest, and otherwise S3CKPT_NO_STEP. */
    atomic_int_least64_t highest_step;
    /* A save asked at this time for a timeline that is not yet claimed. Otherwise it is 0. */
    atomic_int_least64_t rewind_asked_ms;
    char restored_name[NAME_SIZE]; /* This checkpoint was the last to be restored. It is empty if none was. */

    _Atomic(struct unwritten_flag *) unwritten_flags; /* See damage.h. */
};

#endif
