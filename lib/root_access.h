/*
 * What files/ and doctor/ need from a root beyond the public API. They see neither the members of a root nor
 * those of a checkpoint. Every pointer returned here is borrowed from the root.
 */
#ifndef ROOT_ACCESS_H
#define ROOT_ACCESS_H

#include "store/store.h"

/*
 * Begins a public call. It refuses a root that is NULL or was inherited through a fork, and sets `cancel` up
 * to follow the `interrupted` option.
 */
s3ckpt_status root_enter(const s3ckpt_root *root, struct cancel *cancel, s3ckpt_error *error);

/* Returns the root's options, with the defaults filled in. */
const s3ckpt_options *root_options(const s3ckpt_root *root);
struct log *root_log(s3ckpt_root *root);
struct store *root_store(const s3ckpt_root *root);
struct watchdog *root_watchdog(s3ckpt_root *root);
s3ckpt_root *checkpoint_root(const s3ckpt_checkpoint *checkpoint);

/*
 * Runs `work` for the indexes 0 to count - 1, on the root's network threads and on the calling thread. The
 * first failure cancels the rest and is returned.
 */
s3ckpt_status root_run_each(s3ckpt_root *root, size_t count,
                            s3ckpt_status (*work)(void *user, size_t index, const struct call *call),
                            void *user, const struct call *call);

#endif
