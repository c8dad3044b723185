/*
 * An export's files grow in the partial folder, which is hidden inside the destination, and are named there
 * by number. Each file is divided into units. A journal holds the plan's fingerprint, and the checksum of
 * each unit that has been written. A later export of the same plan keeps the units that still match their
 * checksums, so nothing here has to reach the disk in any particular order.
 */
#ifndef FILES_PARTIAL_H
#define FILES_PARTIAL_H

#include "files/direct.h"
#include "files/export.h"

#define UNIT_BYTES (8 * MIB)

struct unit {
    atomic_uint_least32_t missing; /* So many bytes are yet to be written. */
    atomic_uint_least32_t crc32c;
    struct direct_block blocks[UNIT_BYTES / DIRECT_BLOCK_BYTES];
};

struct partial_file {
    struct partial_folder *partial;
    const struct output *output;
    char name[24];
    struct unit *units;
    size_t unit_count;
    pthread_mutex_t writing; /* If `in_turn` is set, each write holds this lock. */
    bool in_turn;
    bool direct;    /* The file's whole blocks go past the page cache. */
    int fd;         /* This is -1 unless the file is kept open. */
    bool published; /* An earlier export left the file whole under its final name. */
};

struct partial_folder {
    struct exporter *exporter;
    char name[64];
    int parent, folder, journal;
    bool locked, resumed;
    struct partial_file *files; /* There is one file for each output. */
    struct unit *units;
    struct direct_memory memory;
    atomic_int failure; /* This is the errno value of the first write that failed. */
};

/* Locks the partial folder in `parent`, and empties it if it is another plan's. Close it even on failure. */
s3ckpt_status partial_open(struct partial_folder *partial, struct exporter *exporter, int parent);
void partial_close(struct partial_folder *partial, bool keep);

/* Counts as written those units of the file at `fd` that match the journal. True if they all do. */
bool partial_recover(struct partial_file *file, int fd);
/* Forgets what the file holds, so that all of its units are fetched and written again. */
void partial_forget(struct partial_file *file);
/* Makes the file at its full size, keeping what it holds. */
s3ckpt_status partial_create(struct partial_file *file, bool keep_open);
/* This is a fetch_sink, whose `user` is the partial file. */
int partial_write(void *user, uint64_t at, const void *data, size_t size);
s3ckpt_status partial_finish(struct partial_file *file, bool sync, s3ckpt_error *error);

#endif
