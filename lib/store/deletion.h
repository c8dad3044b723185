/* These functions delete objects, singly or from a list. */
#ifndef STORE_DELETION_H
#define STORE_DELETION_H

#include "base/size.h"
#include "store/store.h"

s3ckpt_status store_remove_key(struct store *store, const char *key, const struct call *call);

/* A deletion lists keys that are to be deleted together. It is empty when zeroed. */
struct deletion {
    ARRAY(char *) keys;
    bool failed; /* Memory ran out, which deletion_run reports. */
};

void deletion_add(struct deletion *deletion, const char *key);
/* Deletes the keys, if there are any, and frees the list. */
s3ckpt_status deletion_run(struct deletion *deletion, struct store *store, const struct call *call);

#endif
