/* The places that credentials come from, and the order they are tried in. */
#ifndef S3_CREDENTIALS_SOURCE_H
#define S3_CREDENTIALS_SOURCE_H

#include "s3/http.h"
#include "s3/settings.h"

enum source {
    SOURCE_NONE,
    SOURCE_OPTIONS,
    SOURCE_ENVIRONMENT,
    SOURCE_PROFILE, /* or web identity */
    SOURCE_CONTAINER,
    SOURCE_INSTANCE
};

struct found {
    struct keys keys;
    enum source source;
    char origin[256]; /* for messages, such as: profile "train" */
};

/* One search. A source that is not set up returns S3CKPT_NOT_FOUND, and leaves the error alone. */
struct search {
    const struct settings *settings;
    struct connections *connections;
    const struct call *call;
    int64_t now_ms;
    struct profiles profiles;
    struct found found;
    bool transient; /* the failure may pass */
};

/*
 * Reads the files afresh and asks each source in turn. After a first success, `only` names that source: a run
 * must not change its identity because one source had a bad moment.
 */
s3ckpt_status search_chain(struct search *search, enum source only);

#endif
