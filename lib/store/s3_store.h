/* This is the store for s3://bucket/prefix. */
#ifndef STORE_S3_STORE_H
#define STORE_S3_STORE_H

#include "store/store.h"

/* `location` is what follows "s3://". */
s3ckpt_status s3_store_open(struct store **store, const char *location, const s3ckpt_s3_options *options,
                            struct log *log, s3ckpt_error *error);

/* Returns the client behind a store from s3_store_open. Only the tests of the S3 client use it. */
struct s3_client *s3_store_client(struct store *store);

#endif
