/* A tree lists the files that an import reads. */
#ifndef FILES_TREE_H
#define FILES_TREE_H

#include <sys/stat.h>

#include "base/call.h"
#include "base/size.h"

/* A source is a regular file, or a folder that is empty or private. */
struct source_file {
    char *path;
    const char *relative; /* This points into `path`. */
    struct stat seen;
    int fd; /* This is -1 unless the file is kept open. */
};

/* A zeroed tree is empty. */
struct tree {
    ARRAY(struct source_file) sources; /* The sources are sorted by relative path. */
    bool single;                       /* The path was a file, not a folder. */
};

/* Lists `path`, following symbolic links. It refuses a tree that holds `outside`, which is the root's URL. */
s3ckpt_status tree_walk(struct tree *tree, const char *path, const char *outside, const struct call *call);
struct source_file *tree_find(const struct tree *tree, const char *relative);
void tree_free(struct tree *tree);

/* True if the source's mode keeps its group or other users from reading it. */
bool source_is_private(const struct source_file *source);
/* Returns 0 or an errno value, which is ESTALE if the file changed after the walk. Any thread may call it. */
int source_read(const struct source_file *source, uint64_t offset, void *data, size_t size);
/* Explains a failure of source_read. */
s3ckpt_status source_failed(const struct source_file *source, int number, s3ckpt_error *error);

#endif
