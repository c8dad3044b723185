/* The manifest is the commit record. It is JSON whose last field is the checksum of everything before it. */
#ifndef FORMAT_MANIFEST_H
#define FORMAT_MANIFEST_H

#include "format/feature.h"
#include "format/keys.h"
#include "format/wire.h"

struct manifest {
    char name[NAME_SIZE];
    char name_template[NAME_SIZE]; /* The template is empty for a named checkpoint. */
    struct commit_id id;
    int64_t step, committed_ms;
    int world_size;
    uint64_t bytes, stored_bytes;
    s3ckpt_spread upload_seconds;
    uint32_t catalog_nonce;
    struct frame catalog;
    unsigned features; /* These are the features in `requires`. */
    char *metadata;    /* This is a JSON object, which manifest_parse allocates. */
    /* The save applied this policy, which manifest_parse allocates. One that it cannot read is NULL. */
    const s3ckpt_policy *policy;
    bool has_policy;
};

s3ckpt_status metadata_check(const char *metadata, s3ckpt_error *error);
s3ckpt_status manifest_write(const struct manifest *manifest, struct buffer *out, s3ckpt_error *error);
/* This can fail with S3CKPT_DAMAGED or S3CKPT_TOO_NEW. */
s3ckpt_status manifest_parse(const char *text, size_t size, struct manifest *manifest, s3ckpt_error *error);
void manifest_free(struct manifest *manifest);

/* The strings of the result point into the manifest. */
s3ckpt_info manifest_info(const struct manifest *manifest);

#endif
