/* What an export writes: each file, and where its bytes come from. */
#ifndef FILES_PLAN_H
#define FILES_PLAN_H

#include <sys/stat.h>

#include "base/log.h"
#include "base/size.h"
#include "files/safetensors.h"

/* One box of an entry, as it lies in a file. */
struct stretch {
    const char *entry; /* borrowed from the checkpoint */
    int rank;          /* whose copy, where ranks have their own; or -1 */
    bool per_rank;
    s3ckpt_kind kind;
    s3ckpt_dtype dtype, file_dtype;
    int ndim;
    int64_t shape[S3CKPT_MAX_DIMS], offset[S3CKPT_MAX_DIMS], extent[S3CKPT_MAX_DIMS];
    uint64_t at, bytes; /* in the file */
};

/* A file is its head, then its stretches back to back. */
struct output {
    char *path; /* relative, and safe */
    struct buffer head;
    ARRAY(struct stretch) stretches;
    uint64_t bytes;
    bool executable;
    mode_t withheld; /* permission bits that it does not get, whatever the umask */
    bool folder;     /* a folder instead */
};

/* Empty when zeroed. Outputs come in the order to publish them in: an index after its shards. */
struct export_plan {
    s3ckpt_checkpoint *checkpoint;
    const s3ckpt_export_options *options;
    struct log *log;
    ARRAY(struct output) outputs;
    uint64_t bytes;
};

/* A stretch that is yet to be placed, and its name outside. */
struct named_stretch {
    char *name;
    struct stretch stretch;
};

/* Fills in the outputs. It reads the checkpoint's values and notes, and no tensor. */
s3ckpt_status export_plan_make(struct export_plan *plan, s3ckpt_error *error);
void export_plan_free(struct export_plan *plan);
/* Equal for plans that write the same bytes to the same paths. */
uint64_t plan_fingerprint(const struct export_plan *plan);

/* All of an entry, unconverted. */
struct stretch stretch_of_entry(const s3ckpt_entry *entry, int rank);

/* Adds an empty file. *output is valid until the next is added. */
s3ckpt_status plan_add_output(struct export_plan *plan, struct output **output, s3ckpt_error *error,
                              const char *path_format, ...) PRINTF_LIKE(4);
/* Call it once the head is whole, and before any stretch is added. */
s3ckpt_status output_end_head(struct output *output, s3ckpt_error *error);
s3ckpt_status output_add_stretch(struct output *output, const struct stretch *stretch, s3ckpt_error *error);

/* Adds STEM.safetensors, or shards and their index. `metadata` may be NULL. */
s3ckpt_status plan_add_model(struct export_plan *plan, const char *stem, const struct named_stretch *tensors,
                             size_t count, json_t *metadata, s3ckpt_error *error);
/* Adds values.json. */
s3ckpt_status plan_add_values(struct export_plan *plan, const struct named_stretch *values, size_t count,
                              s3ckpt_error *error);
/* Refuses paths that are unsafe or that collide, and adds up the bytes. */
s3ckpt_status plan_check(struct export_plan *plan, s3ckpt_error *error);

#endif
