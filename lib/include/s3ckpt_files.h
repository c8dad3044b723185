/* ---- Files and folders, in and out ---- */

/*
 * Saves a file or any folder, following symbolic links, as s3ckpt_save does. The tensors of a top-level
 * safetensors model become entries under their own names. The files have been read when it returns, so
 * deleting them does no harm. One that changes before then fails the save.
 */
S3CKPT_API s3ckpt_status s3ckpt_import(s3ckpt_root *root, int64_t step, const char *path,
                                       const s3ckpt_save_options *options, s3ckpt_job **job,
                                       s3ckpt_error *error);

typedef struct s3ckpt_export_options {
    size_t size;
    /* Globs on names; default: everything. Files come along with tensors, unless a glob matches a file. */
    const char *const *select;
    size_t select_count;
    const char *strip_prefix;
    s3ckpt_dtype dtype; /* converts floating-point tensors to S3CKPT_F32, S3CKPT_BF16 or S3CKPT_F16 */
    bool overwrite;
    /* With a world size, only this rank's slice along `dim`, cut as torch.chunk does. */
    int rank;
    int world_size;
    int dim;
    uint64_t max_shard_bytes; /* default: one file */
    const char *const *exclude;
    size_t exclude_count;
    bool no_sync; /* do not wait for the disk; a power cut may then leave partial files */

    void *user;
    /*
     * Of the whole export; the first call counts what an interrupted one left. It runs on any thread, one
     * call at a time, and must not call the library.
     */
    void (*progress)(void *user, uint64_t bytes_done, uint64_t bytes_total);
    /* Called on the calling thread for each file, once all are in place. */
    void (*written)(void *user, const char *path, uint64_t bytes);
} s3ckpt_export_options;
#define S3CKPT_EXPORT_OPTIONS(...)                                                                           \
    ((s3ckpt_export_options){.size = sizeof(s3ckpt_export_options), __VA_ARGS__})

/*
 * Writes a checkpoint to a folder or an s3:// prefix: imported files as they were, and a trainer's tensors as
 * safetensors beside its files. No partial file ever has its final name. In a folder, the same call takes up
 * an interrupted export where it stopped.
 */
S3CKPT_API s3ckpt_status s3ckpt_export(s3ckpt_checkpoint *checkpoint, const char *destination,
                                       const s3ckpt_export_options *options, s3ckpt_error *error);

/* The norm (Euclidean) and the sum are of the finite values. A complex number counts as two. */
typedef struct s3ckpt_norms {
    double norm, sum;
    uint64_t nans, infinities;
} s3ckpt_norms;

/* Reads these tensors, in bounded memory, and fills `norms` for each. Per-rank ones are refused. */
S3CKPT_API s3ckpt_status s3ckpt_checkpoint_norms(s3ckpt_checkpoint *checkpoint,
                                                 const s3ckpt_entry *const *tensors, size_t count,
                                                 s3ckpt_norms *norms, s3ckpt_error *error);
