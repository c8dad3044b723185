/* ---- Files and folders, in and out ---- */

/*
 * Saves a safetensors file or any folder, as s3ckpt_save does. The files are open when it returns, so
 * deleting them does no harm.
 */
S3CKPT_API s3ckpt_status s3ckpt_import(s3ckpt_root *root, int64_t step, const char *path,
                                       const s3ckpt_save_options *options, s3ckpt_job **job,
                                       s3ckpt_error *error);

typedef struct s3ckpt_export_options {
    size_t size;
    const char *const *select; /* globs on names; default: everything */
    size_t select_count;
    const char *strip_prefix;
    s3ckpt_dtype dtype; /* converts floating-point tensors to S3CKPT_F32, S3CKPT_BF16 or S3CKPT_F16 */
    bool overwrite;
    /* With a world size, only this rank's slice along `dim`. */
    int rank;
    int world_size;
    int dim;
    uint64_t max_shard_bytes;
} s3ckpt_export_options;
#define S3CKPT_EXPORT_OPTIONS(...)                                                                           \
    ((s3ckpt_export_options){.size = sizeof(s3ckpt_export_options), __VA_ARGS__})

/*
 * Writes a checkpoint to a folder or an s3:// prefix: imported files as they were, and a trainer's tensors as
 * safetensors beside its files.
 */
S3CKPT_API s3ckpt_status s3ckpt_export(s3ckpt_checkpoint *checkpoint, const char *destination,
                                       const s3ckpt_export_options *options, s3ckpt_error *error);
