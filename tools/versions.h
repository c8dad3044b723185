/*
 * A folder that changes atomically is a link, DIR, to one of the versions in a hidden folder beside it. The
 * version before it stays too, for a reader that has just followed the link.
 */
#ifndef TOOLS_VERSIONS_H
#define TOOLS_VERSIONS_H

#include "session.h"

/* The paths are absolute, and NULL where there is none. Zeroed versions may be closed. */
struct versions {
    char *link, *folder, *current, *draft;
    FILE *lock;
    bool switched;
};

/* Locks the hidden folder. It refuses a DIR that is neither absent, nor an empty folder, nor its own link. */
s3ckpt_status versions_open(struct versions *versions, const char *path, struct session *session);
/* Discards any draft, and returns the path for a new one. */
const char *versions_draft(struct versions *versions, int64_t step);
/* Makes the draft the current version. */
s3ckpt_status versions_switch(struct versions *versions, struct session *session);
void versions_close(struct versions *versions);

#endif
