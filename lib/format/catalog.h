/* The catalog lists a checkpoint's writers with their objects, each distinct layout once, and its entries. */
#ifndef FORMAT_CATALOG_H
#define FORMAT_CATALOG_H

#include "base/size.h"
#include "format/layout.h"
#include "format/manifest.h"

/* Writer i is rank i. One more may follow the ranks, with entries added at the commit. */
struct catalog_writer {
    struct writer_id id;
    uint64_t index_size;
    struct frame head;
    size_t first_object, object_count; /* These index the catalog's object_sizes. */
};

/* This tells whether the ranks' copies of an entry differed. The numbers are part of the format. */
enum difference {
    DIFFERENCE_NONE,
    DIFFERENCE_KEPT,   /* Each rank's copy is kept, and is found through its own index. */
    DIFFERENCE_DROPPED /* Only the copy that the layout names is kept. */
};

struct catalog_entry {
    const char *name;
    struct form form;
    bool per_rank;
    uint64_t stored_bytes;
    size_t layout;
    enum difference difference;
};

struct catalog_layout {
    struct wire boxes;
    uint64_t box_count;
};

/* A zeroed catalog is empty. It borrows names and layouts; after catalog_parse they point into `content`. */
struct catalog {
    ARRAY(struct catalog_writer) writers;
    ARRAY(uint64_t) object_sizes;
    ARRAY(struct catalog_layout) layouts;
    ARRAY(struct catalog_entry) entries; /* The entries are sorted by name. */
    struct buffer content;
};

s3ckpt_status catalog_write(const struct catalog *catalog, struct buffer *out, struct frame *frame,
                            s3ckpt_error *error);
/* Free the catalog even if this fails. A layout is checked only when it is walked. */
s3ckpt_status catalog_parse(const void *stored, struct frame frame, struct catalog *catalog,
                            s3ckpt_error *error);
void catalog_free(struct catalog *catalog);

const struct catalog_entry *catalog_find(const struct catalog *catalog, const char *name);
struct layout_cursor catalog_boxes(const struct catalog *catalog, const struct catalog_entry *entry);

/* Visits every object of the checkpoint in the folder `name`, except its manifest, until a visit fails. */
typedef s3ckpt_status object_visitor(void *user, const char *key, uint64_t size, s3ckpt_error *error);
s3ckpt_status catalog_objects(const struct catalog *catalog, const struct manifest *manifest,
                              const char *name, object_visitor *visit, void *user, s3ckpt_error *error);

#endif
