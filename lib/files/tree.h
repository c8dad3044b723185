/* The files that an import reads. */
#ifndef FILES_TREE_H
#define FILES_TREE_H

#include <sys/stat.h>

#include "base/call.h"
#include "base/size.h"

/* A regular file, or a folder that is empty or closed. */
struct source_file {
    char *path;
    const char *relative; /* the end of `path` */
    struct stat seen;
    int fd; /* or -1 */
};

/* Empty when zeroed. */
struct tree {
    ARRAY(struct source_file) sources; /* sorted by relative path */
    bool single;                       /* the path was a file, not a folder */
};

/* Follows symbolic links. Refuses a tree that holds the folder `outside`, which may be any URL. */
s3ckpt_status tree_walk(struct tree *tree, const char *path, const char *outside, const struct call *call);
struct source_file *tree_find(const struct tree *tree, const char *relative);
void tree_free(struct tree *tree);

/* Whether its mode keeps its group or other users from reading it. */
bool source_is_closed(const struct source_file *source);
/* From any thread. Returns an errno value: ESTALE if the file is no longer as the walk saw it. */
int source_read(const struct source_file *source, uint64_t offset, void *data, size_t size);
/* Explains a failure of source_read. */
s3ckpt_status source_failed(const struct source_file *source, int number, s3ckpt_error *error);

#endif
