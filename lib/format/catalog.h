/* What a checkpoint holds: its writers with their objects, each distinct layout once, and its entries. */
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
    size_t first_object, object_count; /* in object_sizes */
};

/* Whether the ranks' copies of an entry differed, and what became of them. The numbers are stored. */
enum difference {
    DIFFERENCE_NONE,
    DIFFERENCE_KEPT,   /* each rank's copy lies in its own index */
    DIFFERENCE_DROPPED /* only the copy that the layout gives counts */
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

/* Empty when zeroed. Names and layouts are borrowed; after catalog_parse, from `content`. */
struct catalog {
    ARRAY(struct catalog_writer) writers;
    ARRAY(uint64_t) object_sizes;
    ARRAY(struct catalog_layout) layouts;
    ARRAY(struct catalog_entry) entries; /* sorted by name */
    struct buffer content;
};

s3ckpt_status catalog_write(const struct catalog *catalog, struct buffer *out, struct frame *frame,
                            s3ckpt_error *error);
/* Free the catalog whatever happens. Layouts are checked only as they are walked. */
s3ckpt_status catalog_parse(const void *stored, struct frame frame, struct catalog *catalog,
                            s3ckpt_error *error);
void catalog_free(struct catalog *catalog);

const struct catalog_entry *catalog_find(const struct catalog *catalog, const char *name);
struct layout_cursor catalog_boxes(const struct catalog *catalog, const struct catalog_entry *entry);

/* Visits every object of the checkpoint in the folder `name` but its manifest, until a visit fails. */
typedef s3ckpt_status object_visitor(void *user, const char *key, uint64_t size);
s3ckpt_status catalog_objects(const struct catalog *catalog, const struct manifest *manifest,
                              const char *name, object_visitor *visit, void *user);

#endif
