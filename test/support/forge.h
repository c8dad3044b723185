/* Writes the objects of a checkpoint with no entries straight to a store, in whatever state a test needs. */
#ifndef SUPPORT_FORGE_H
#define SUPPORT_FORGE_H

#include "format/keys.h"
#include "store/store.h"

/* Zero means default. */
struct forgery {
    int64_t step;
    const char *name;             /* of a named checkpoint */
    const char *name_template;    /* DEFAULT_TEMPLATE */
    int64_t timeline, generation; /* 1 */
    const char *run_id;           /* one that no root has */
    const char *origin;           /* the root that it was first written to; this one */
    const char *metadata;
    int64_t committed_ms; /* now */
    bool unfinished;      /* leaves the manifest out */
};

struct forged {
    char name[NAME_SIZE];
    struct commit_id id;
    struct key data, index, catalog, manifest; /* in the order written */
};

s3ckpt_status forge(struct store *store, const struct forgery *forgery, struct forged *forged,
                    const struct call *call);

#endif
