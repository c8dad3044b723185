/* An open root: what its saves, restores and prunes share. */
#ifndef ROOT_H
#define ROOT_H

#include "base/log.h"
#include "base/table.h"
#include "format/keys.h"
#include "pipeline/scratch.h"
#include "pipeline/workers.h"
#include "root_access.h"

struct s3ckpt_root {
    /* Fixed once it is open. */
    s3ckpt_options options; /* with defaults filled in, and pointers to the root's own copies */
    char name_template[NAME_SIZE];
    s3ckpt_policy policy; /* options.policy points here, or is NULL if the root never prunes */
    s3ckpt_s3_options s3;
    struct table texts; /* the strings of the policy and the S3 options */
    char run_id[S3CKPT_RUN_ID_SIZE];
    int cpus; /* this rank's share */
    int nearby_connections;
    uint64_t process; /* the process_identity of the process that opened it */
    struct log log;
    struct watchdog watchdog;
    struct store *store;
    struct group *group; /* NULL without a collective */
    struct devices *devices;
    struct pool *pool;
    struct workers *network; /* one a connection */
    struct workers *compute;
    struct scratches scratches;
    struct pulse *pulse; /* NULL with one rank */

    /* Set by restores and saves, which never run at once. */
    atomic_int_least64_t timeline;     /* that its saves go to; it only rises, and is 0 until one is chosen */
    atomic_int_least64_t highest_step; /* this root's last commit, if that was the latest checkpoint */
    atomic_int_least64_t rewind_asked_ms; /* when a save asked for a timeline that is not yet claimed, or 0 */

    _Atomic(struct unwritten_flag *) unwritten_flags; /* see retain/damage.h */

    /* The calling thread's. */
    struct saver *saver; /* from the first save on */
    uint32_t saves, meetings;
    s3ckpt_report restored;
    char restored_name[NAME_SIZE];
    struct buffer restored_warnings;
};

bool root_coordinates(const s3ckpt_root *root);

/* How many connections should carry data, by what the store has shown so far. */
size_t root_connections(const s3ckpt_root *root);

/* The folder that a public call means by a step and an optional name. */
s3ckpt_status root_name(const s3ckpt_root *root, int64_t step, const char *name, char folder[NAME_SIZE],
                        s3ckpt_error *error);

#endif
