/* The manifest is the commit record. It is JSON whose last field is the checksum of everything before it. */
#ifndef FORMAT_MANIFEST_H
#define FORMAT_MANIFEST_H

#include "base/size.h"
#include "format/feature.h"
#include "format/keys.h"
#include "format/wire.h"

/* A need is an earlier save, of a lower step in the same series, whose data objects a checkpoint refers to.
 */
struct need {
    char name[NAME_SIZE], save[SAVE_ID_SIZE];
    uint64_t stored_bytes;
    /* These count that save and all that it needs in turn. */
    uint64_t chain_saves, chain_bytes;
};
typedef ARRAY(struct need) need_list;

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
    /* The lowest step comes first. The last needs each of the others, directly or in turn. */
    need_list needs;
    s3ckpt_need *public_needs; /* manifest_parse makes these for manifest_info. */
};

s3ckpt_status metadata_check(const char *metadata, s3ckpt_error *error);
s3ckpt_status manifest_write(const struct manifest *manifest, struct buffer *out, s3ckpt_error *error);
/* This can fail with S3CKPT_DAMAGED or S3CKPT_TOO_NEW. */
s3ckpt_status manifest_parse(const char *text, size_t size, struct manifest *manifest, s3ckpt_error *error);
void manifest_free(struct manifest *manifest);

bool manifest_is_incremental(const struct manifest *manifest);
/* Describes the manifest's own save, as a checkpoint that needs it would. */
struct need manifest_as_need(const struct manifest *manifest);

/* The strings of the result point into the manifest. */
s3ckpt_info manifest_info(const struct manifest *manifest);

#endif
