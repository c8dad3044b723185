/* The store for s3://bucket/prefix. */
#ifndef STORE_S3_STORE_H
#define STORE_S3_STORE_H

#include "s3/s3.h"
#include "store/store.h"

/* `location` is what follows "s3://". */
s3ckpt_status s3_store_open(struct store **store, const char *location, const s3ckpt_s3_options *options,
                            struct log *log, s3ckpt_error *error);

/* The client behind a store, or NULL if the store is of another kind. */
struct s3_client *s3_store_client(struct store *store);

#endif
