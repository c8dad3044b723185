/*
 * The store in a directory, which any number of processes and machines may share.
 *
 * An object is written beside its place under a hidden name, synced, and renamed, and then every folder up to
 * the root is synced. Deletes are synced too, and take the folders that they empty with them. A new
 * empty object is created in its place.
 *
 * A key with an empty part, "." or ".." is S3CKPT_INVALID. Symbolic links below the root are followed for
 * reading and listing, but nothing is ever written or deleted through one.
 */
#ifndef STORE_DIR_H
#define STORE_DIR_H

#include "store/store.h"

/* Creates nothing. The store's url is the same for every spelling of `path`, whether it exists yet or not. */
s3ckpt_status dir_store_open(struct store **store, const char *path, s3ckpt_error *error);

#endif
