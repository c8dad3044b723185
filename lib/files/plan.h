/* An export's plan lists each file to write, and where its bytes come from. */
#ifndef FILES_PLAN_H
#define FILES_PLAN_H

#include <sys/stat.h>

#include "base/log.h"
#include "base/size.h"
#include "files/safetensors.h"

/* A region is one box of an entry, as it lies in a file. */
struct region {
    const char *entry; /* The name is borrowed from the checkpoint. */
    int rank;          /* This rank's copy is read, or it is -1 if the entry has only one. */
    bool per_rank;
    s3ckpt_kind kind;
    s3ckpt_dtype dtype, file_dtype;
    int ndim;
    int64_t shape[S3CKPT_MAX_DIMS], offset[S3CKPT_MAX_DIMS], extent[S3CKPT_MAX_DIMS];
    uint64_t at, bytes; /* These give the region's place in the file. */
};

/* An output is a file to write. It consists of its head, and then its regions back to back. */
struct output {
    char *path; /* The path is relative, and plan_check makes sure that it is safe. */
    struct buffer head;
    ARRAY(struct region) regions;
    uint64_t bytes;
    bool executable;
    mode_t denied; /* The file does not get these permission bits, whatever the umask. */
    bool folder;   /* The output is a folder, and has no bytes. */
};

/* A zeroed plan is empty. Outputs are in the order to publish them in, so an index follows its shards. */
struct export_plan {
    s3ckpt_checkpoint *checkpoint;
    const s3ckpt_export_options *options;
    struct log *log;
    ARRAY(struct output) outputs;
    uint64_t bytes;
};

/* This is a region that has no place in a file yet, with the name that it will have there. */
struct named_region {
    char *name;
    struct region region;
};

/* Fills in the outputs. It reads the checkpoint's values and attributes, but no tensor. */
s3ckpt_status export_plan_make(struct export_plan *plan, s3ckpt_error *error);
void export_plan_free(struct export_plan *plan);
void output_free(struct output *output);
/* Returns a hash that is equal for plans which write the same bytes to the same paths. */
uint64_t plan_fingerprint(const struct export_plan *plan);

/* Returns the region that is the whole entry, in its own dtype. */
struct region region_of_entry(const s3ckpt_entry *entry, int rank);

/* Adds an empty file. *output is valid until the next is added. */
s3ckpt_status plan_add_output(struct export_plan *plan, struct output **output, s3ckpt_error *error,
                              const char *path_format, ...) PRINTF_LIKE(4);
/* Call this once the head is complete, and before any region is added. */
s3ckpt_status output_end_head(struct output *output, s3ckpt_error *error);
s3ckpt_status output_add_region(struct output *output, const struct region *region, s3ckpt_error *error);
/* Turns a config.json that has its region into one that names the export's dtype. */
s3ckpt_status output_convert_config(struct output *output, const struct export_plan *plan,
                                    s3ckpt_error *error);

/* Adds STEM.safetensors, or shards and their index. `metadata` may be NULL. */
s3ckpt_status plan_add_model(struct export_plan *plan, const char *stem, const struct named_region *tensors,
                             size_t count, json_t *metadata, s3ckpt_error *error);
/* Adds values.json. */
s3ckpt_status plan_add_values(struct export_plan *plan, const struct named_region *values, size_t count,
                              s3ckpt_error *error);
/* Refuses paths that are unsafe or that collide, and adds up the bytes. */
s3ckpt_status plan_check(struct export_plan *plan, s3ckpt_error *error);

#endif
