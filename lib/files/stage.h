/*
 * A hidden folder inside the destination, where an export's files grow under their numbers. Its journal holds
 * the plan's fingerprint, then a slot for each unit of each file with the unit's checksum once it is written.
 * A later export of the same plan keeps the units that still match, so nothing here has to reach the disk in
 * any order.
 */
#ifndef FILES_STAGE_H
#define FILES_STAGE_H

#include "files/export.h"

#define UNIT_BYTES (8 * MIB)

struct unit {
    atomic_uint_least32_t missing; /* bytes */
    atomic_uint_least32_t crc32c;
};

struct staged {
    struct stage *stage;
    const struct output *output;
    char name[24];
    struct unit *units;
    size_t unit_count;
    pthread_mutex_t writing; /* held for each write, if `in_turn` */
    bool in_turn;
    int fd;         /* or -1 */
    bool published; /* whole under its final name, by an earlier export */
};

struct stage {
    struct exporter *exporter;
    char name[64];
    int parent, folder, journal;
    bool locked, resumed;
    struct staged *files; /* by output */
    struct unit *units;
    atomic_int failure; /* errno of the first write that failed */
};

/* Locks the stage in the folder `parent`, and empties it if it is another plan's. Close it even on failure.
 */
s3ckpt_status stage_open(struct stage *stage, struct exporter *exporter, int parent);
void stage_close(struct stage *stage, bool keep);

/* Counts as written the units of the file at `fd` that match the journal. True if they all do. */
bool staged_recover(struct staged *file, int fd);
/* Counts every unit as missing. */
void staged_forget(struct staged *file);
/* Makes the file at its full size, keeping what it holds. */
s3ckpt_status staged_create(struct staged *file, bool keep_open);
/* A fetch_sink, whose user is the staged file. */
int staged_write(void *user, uint64_t at, const void *data, size_t size);
s3ckpt_status staged_finish(struct staged *file, bool sync, s3ckpt_error *error);

#endif
