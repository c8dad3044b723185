/* One committed checkpoint, open for reading. */
#ifndef RESTORE_CHECKPOINT_H
#define RESTORE_CHECKPOINT_H

#include "format/catalog.h"
#include "survey/indexes.h"
#include "survey/series.h"

struct s3ckpt_checkpoint {
    s3ckpt_root *root;
    uint64_t process;     /* the root's, which closing needs even if the root is gone */
    char name[NAME_SIZE]; /* of its folder */
    struct manifest manifest;
    s3ckpt_info info;
    struct catalog catalog;
    s3ckpt_entry *entries;        /* one for each of the catalog's */
    struct loaded_index *indexes; /* one for each writer, loaded as needed */
    bool *warned;                 /* one for each entry: a read has told that it got another rank's copy */
    s3ckpt_entry rank_entry;

    /* Over all its reads. */
    struct buffer warnings;
    struct traffic traffic;
    uint64_t bytes;
    atomic_uint_least64_t stored_bytes;
    atomic_uint_least64_t copy_micros;
};

s3ckpt_status checkpoint_load(s3ckpt_checkpoint **out, s3ckpt_root *root, const struct head *head,
                              const struct call *call);

/* Begins a public call, as root_enter does. */
s3ckpt_status checkpoint_enter(s3ckpt_checkpoint *checkpoint, struct cancel *cancel, struct call *call,
                               s3ckpt_error *error);

/* Passes a read's result on, but tells a missing object as S3CKPT_PRUNED or S3CKPT_DAMAGED, whichever it is.
 * Other damage is flagged for pruners.
 */
s3ckpt_status checkpoint_explain(const s3ckpt_checkpoint *checkpoint, s3ckpt_status status,
                                 const struct call *call);

/* `key` holds the text that the source points to. */
struct index_source checkpoint_index_source(const s3ckpt_checkpoint *checkpoint, size_t writer,
                                            struct key *key);

/* The record of one entry in one writer's index. */
struct record_want {
    size_t writer;
    const char *name;
};

/* Fetches what it takes for checkpoint_record to give these records. It reorders them. */
s3ckpt_status checkpoint_fetch_records(s3ckpt_checkpoint *checkpoint, struct record_want *wants, size_t count,
                                       const struct call *call);
s3ckpt_status checkpoint_record(const s3ckpt_checkpoint *checkpoint, struct record_want want,
                                struct record *record, s3ckpt_error *error);
/* For an index that passed its checksum but contradicts itself or the catalog. */
s3ckpt_status checkpoint_bad_index(const s3ckpt_checkpoint *checkpoint, size_t writer, const char *name,
                                   s3ckpt_error *error);
/* Tells a fault in this part of a record as damage, or as something too new. */
s3ckpt_status checkpoint_check_index(const s3ckpt_checkpoint *checkpoint, size_t writer, const char *name,
                                     const struct wire *part, s3ckpt_error *error);

/*
 * The writer whose index has this rank's copy of an entry that is per rank or whose copies are kept. For the
 * second kind, only the index can tell that the rank held none.
 */
bool checkpoint_writer_of(const s3ckpt_checkpoint *checkpoint, const struct catalog_entry *entry, int rank,
                          size_t *writer);
/* Once that record has been fetched. *held is false if the rank held none. */
s3ckpt_status checkpoint_own_record(const s3ckpt_checkpoint *checkpoint, const struct catalog_entry *entry,
                                    size_t writer, struct record *record, bool *held, s3ckpt_error *error);

#endif
