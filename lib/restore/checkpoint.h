/* This is one committed checkpoint, open for reading. */
#ifndef RESTORE_CHECKPOINT_H
#define RESTORE_CHECKPOINT_H

#include "engine/engine.h"
#include "format/catalog.h"
#include "restore/read_ahead.h"
#include "series/indexes.h"
#include "series/scan.h"

struct s3ckpt_checkpoint {
    s3ckpt_root *root; /* Only public calls use this. The rest use its two parts below. */
    struct engine *engine;
    struct series *series;
    struct read_ahead *ahead;
    struct store *reader;  /* This is the read-ahead cache, or else the series' store. */
    struct mirror *mirror; /* A follower lends this, and reads then go through it. */
    uint64_t process;     /* This is copied from the root, since closing needs it even if the root is gone. */
    char name[NAME_SIZE]; /* This is the name of its folder. */
    struct manifest manifest;
    bool uncommitted; /* The store has no manifest for it yet, so its damage is not flagged. */
    s3ckpt_info info;
    struct catalog catalog;
    s3ckpt_entry *entries;        /* There is one for each entry of the catalog. */
    struct loaded_index *indexes; /* There is one for each writer, and it is loaded when needed. */
    bool *warned; /* This tells for each entry whether a read has warned that it got another rank's copy. */
    s3ckpt_entry rank_entry;

    /* These add up over all its reads. */
    struct buffer warnings;
    struct traffic traffic;
    uint64_t bytes;
    atomic_uint_least64_t stored_bytes;
    atomic_uint_least64_t copy_micros;
    atomic_uint_least64_t flagged_needs; /* This has a bit for each need in which damage has been found. */
};

/* Opens the checkpoint. It takes over `ahead`, which may be NULL, even if it fails. */
s3ckpt_status checkpoint_load(s3ckpt_checkpoint **out, s3ckpt_root *root, const struct head *head,
                              struct read_ahead *ahead, const struct call *call);

/* Opens the objects that a copy has stored, by the manifest that it is yet to write. */
s3ckpt_status checkpoint_load_uncommitted(s3ckpt_checkpoint **out, s3ckpt_root *root, const char *name,
                                          const struct buffer *manifest, const struct call *call);

/* Begins a public call, as root_enter does. */
s3ckpt_status checkpoint_enter(s3ckpt_checkpoint *checkpoint, struct cancel *cancel, struct call *call,
                               s3ckpt_error *error);

/*
 * Returns a read's status, but turns a missing object into S3CKPT_PRUNED or S3CKPT_DAMAGED, whichever it is.
 * It flags other damage for pruners.
 */
s3ckpt_status checkpoint_explain(const s3ckpt_checkpoint *checkpoint, s3ckpt_status status,
                                 const struct call *call);

/* Makes a state, and has the caller's `prepare` callback fill it. Free the state whatever happens. */
typedef s3ckpt_status prepare_callback(void *user, s3ckpt_checkpoint *checkpoint, s3ckpt_state *state,
                                       s3ckpt_error *error);
s3ckpt_status checkpoint_prepare(s3ckpt_checkpoint *checkpoint, prepare_callback *prepare, void *user,
                                 s3ckpt_state **state, s3ckpt_error *error);

/* Returns a report with what the reads so far have counted. It borrows the checkpoint's name. */
s3ckpt_report checkpoint_report(const s3ckpt_checkpoint *checkpoint);

/* Tells where a writer's index is stored. */
struct index_source checkpoint_index_source(const s3ckpt_checkpoint *checkpoint, size_t writer);

/* Returns the key of an object that a chunk names in this writer's index, which must be loaded. */
struct key checkpoint_data_key(const s3ckpt_checkpoint *checkpoint, size_t writer, uint32_t base,
                               uint32_t object);
/* Flags the save of such a base as damaged, so that no later save builds on it. Base 0 is left to
 * checkpoint_explain. */
void checkpoint_flag_base(s3ckpt_checkpoint *checkpoint, size_t writer, uint32_t base,
                          const struct call *call);

/* This names the record of one entry in one writer's index. */
struct record_want {
    size_t writer;
    const char *name;
};

/*
 * Fetches the index blocks that hold these records, so that checkpoint_record can return them. It reorders
 * `wants`.
 */
s3ckpt_status checkpoint_fetch_records(s3ckpt_checkpoint *checkpoint, struct record_want *wants, size_t count,
                                       const struct call *call);
s3ckpt_status checkpoint_record(const s3ckpt_checkpoint *checkpoint, struct record_want want,
                                struct record *record, s3ckpt_error *error);
/* Reports an index that passed its checksum but contradicts itself or the catalog. */
s3ckpt_status checkpoint_bad_index(const s3ckpt_checkpoint *checkpoint, size_t writer, const char *name,
                                   s3ckpt_error *error);
/* Fails if this part of a record could not be parsed, either as damaged or as too new for this release. */
s3ckpt_status checkpoint_check_index(const s3ckpt_checkpoint *checkpoint, size_t writer, const char *name,
                                     const struct wire *part, s3ckpt_error *error);

/*
 * Finds the writer whose index has this rank's copy of an entry that is per rank or whose differing copies
 * are kept. For the second kind, only the index can tell that the rank held no copy.
 */
bool checkpoint_writer_of(const s3ckpt_checkpoint *checkpoint, const struct catalog_entry *entry, int rank,
                          size_t *writer);
/* Returns that writer's record, which must have been fetched. *held is false if the rank held no copy. */
s3ckpt_status checkpoint_own_record(const s3ckpt_checkpoint *checkpoint, const struct catalog_entry *entry,
                                    size_t writer, struct record *record, bool *held, s3ckpt_error *error);

#endif
