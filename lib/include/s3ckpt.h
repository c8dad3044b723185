/*
 * s3ckpt: sharded training checkpoints, from GPU or host memory to S3 or a directory, and back.
 *
 *     s3ckpt_open(&root, "s3://bucket/run", &S3CKPT_OPTIONS(.keep = 3), &error);
 *     s3ckpt_state_new(&state);
 *     s3ckpt_add_tensor(state, "wte", &S3CKPT_TENSOR(.data = wte, .dtype = S3CKPT_BF16, .ndim = 2,
 *                                                    .shape = {V, C}));
 *     s3ckpt_resume(root, state, stream, &step, &error);
 *     while (step < last) {
 *         forward_and_backward(stream);
 *         s3ckpt_fence(root, stream, &error);
 *         update(stream);
 *         if (++step % 500 == 0)
 *             s3ckpt_save(root, step, state, stream, NULL, NULL, &error);
 *     }
 *     s3ckpt_close(root, &error);
 *
 * Conventions
 * - A call returns S3CKPT_OK, or a status with its detail in `error`, which may be NULL.
 * - An option struct starts with its size, which its macro fills in. Zero means default, and so does a NULL
 *   struct. Structs and strings passed in are copied.
 * - What comes through an out-parameter is yours to free; what a getter returns is borrowed. Structs that the
 *   library hands out may grow at their end.
 * - A stream is a cudaStream_t or CUstream. NULL is the default stream. Host memory ignores it.
 * - One thread at a time uses a root, with its checkpoints. A job may be used from any thread.
 * - After fork, the child must open its own root. Inherited ones refuse work, and closing them does nothing.
 *   An inherited job counts as done, has no report, and fails its wait with S3CKPT_INVALID.
 * - If descriptor 0, 1 or 2 is closed, a placeholder takes its number, so that no file or socket does.
 *   Reading and writing it still fail with EBADF.
 */
#ifndef S3CKPT_H
#define S3CKPT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define S3CKPT_API __attribute__((visibility("default")))
#define S3CKPT_VERSION "0.2.0"

/* Returns the version of the library that is loaded. */
S3CKPT_API const char *s3ckpt_version(void);

/* ---- Errors ---- */

typedef enum s3ckpt_status {
    S3CKPT_OK = 0,
    S3CKPT_INVALID = 1,     /* An argument, option or setting is wrong. */
    S3CKPT_NOT_FOUND = 2,   /* There is no such checkpoint. */
    S3CKPT_EXISTS = 3,      /* The checkpoint or file is already there. */
    S3CKPT_MISMATCH = 4,    /* The ranks disagree, or the state does not fit the checkpoint. */
    S3CKPT_DAMAGED = 5,     /* Stored bytes are missing or malformed, or fail their checksum. */
    S3CKPT_TOO_NEW = 6,     /* A newer s3ckpt wrote the checkpoint: upgrade. */
    S3CKPT_DENIED = 7,      /* The credentials are missing or wrong, or lack a permission. */
    S3CKPT_IO_ERROR = 8,    /* The store or the file system failed. */
    S3CKPT_DEVICE = 9,      /* The GPU driver or a collective failed. */
    S3CKPT_TIMEOUT = 10,    /* A deadline passed. */
    S3CKPT_CANCELLED = 11,  /* The work was cancelled, interrupted or superseded. */
    S3CKPT_IN_DOUBT = 12,   /* The save may or may not be committed. */
    S3CKPT_NO_MEMORY = 13,  /* Memory or threads ran out. */
    S3CKPT_PRUNED = 14,     /* The checkpoint was deleted while it was being read. */
    S3CKPT_IN_PROGRESS = 15 /* The job has not ended yet. */
} s3ckpt_status;

/* A call writes its error only when it fails. Details that do not apply are zero or empty. */
typedef struct s3ckpt_error {
    s3ckpt_status status;
    int rank; /* This is the rank at fault, or -1. */
    int http_status;
    int system_error; /* This is an errno value. A full store gives ENOSPC or EDQUOT, even on S3. */
    char operation[32];
    char s3_code[64];
    char request_id[64];
    char key[1104];
    char message[4096]; /* The message says what failed, where, and what to do. */
} s3ckpt_error;

/* Returns the status as a word or two, such as "not found". */
S3CKPT_API const char *s3ckpt_status_name(s3ckpt_status status);

/* ---- Opening a root ---- */

typedef struct s3ckpt_root s3ckpt_root;

typedef enum s3ckpt_log_level { S3CKPT_LOG_WARNING = 1, S3CKPT_LOG_INFO, S3CKPT_LOG_DEBUG } s3ckpt_log_level;

typedef enum s3ckpt_compression {
    S3CKPT_COMPRESS_AUTO, /* Always compress weights and moments, and other data while the network is the
                             limit. */
    S3CKPT_COMPRESS_ON,
    S3CKPT_COMPRESS_OFF,
    S3CKPT_COMPRESS_COMPATIBLE /* Use only the codecs that release 0.1.0 reads, while the network is the
                                  limit. */
} s3ckpt_compression;

/* This sets what a save does if the replicas of a box of over 64 KiB differ. */
typedef enum s3ckpt_differing_replicas {
    S3CKPT_REPLICAS_FAIL,
    S3CKPT_REPLICAS_FIRST /* The save warns. Replica 0 writes such boxes whole, without the others' help. */
} s3ckpt_differing_replicas;

typedef enum s3ckpt_addressing {
    S3CKPT_ADDRESSING_AUTO,
    S3CKPT_ADDRESSING_PATH,
    S3CKPT_ADDRESSING_VIRTUAL
} s3ckpt_addressing;

/* Whatever is left unset comes from the standard AWS_* variables and files. */
typedef struct s3ckpt_s3_options {
    size_t struct_size;
    const char *endpoint;
    const char *region;
    const char *profile;
    const char *access_key_id;
    const char *secret_access_key;
    const char *session_token;
    const char *ca_bundle;
    const char *storage_class; /* This applies to data objects, and is a name such as "STANDARD_IA". */
    const char *encryption;    /* Server-side encryption is "AES256" or "aws:kms". */
    const char *kms_key_id;
    s3ckpt_addressing addressing;
    uint64_t max_bytes_per_second; /* By default there is no cap. */
    double stall_seconds;          /* A request that moves no byte for this long is sent again. */
    double retry_seconds;          /* A failing request is retried for this long. */
    bool anonymous;                /* Use no credentials, as for a public bucket. */
    bool requester_pays;           /* Accept the charges of a Requester Pays bucket. */
} s3ckpt_s3_options;
#define S3CKPT_S3_OPTIONS(...) ((s3ckpt_s3_options){.struct_size = sizeof(s3ckpt_s3_options), __VA_ARGS__})

/* A checkpoint is kept if any rule keeps it. Pinned and named ones, and the last commit, are always kept. */
typedef struct s3ckpt_policy {
    size_t struct_size;
    int64_t keep;       /* Keep the N highest whole checkpoints. N must be at least 1. */
    int64_t keep_every; /* Keep the steps that are a multiple of this. */
    double keep_within; /* Keep what was committed within so many seconds. */
    int64_t keep_best;  /* Keep the N best by `metric`. */
    const char *metric; /* This names a number in the checkpoint's metadata. */
    bool maximize;      /* A higher metric is better. By default a lower one is. */
    /* An unfinished save is swept once it has been idle for so long. Default: 24 h; negative: at once. */
    double grace_seconds;
} s3ckpt_policy;
#define S3CKPT_POLICY(...) ((s3ckpt_policy){.struct_size = sizeof(s3ckpt_policy), __VA_ARGS__})

/*
 * These are the trainer's own collectives, on host memory, among the ranks of the root. They are called only
 * on the calling thread, inside calls that every rank makes. They return 0 on success, and must enforce their
 * own deadline.
 */
typedef struct s3ckpt_collective {
    size_t struct_size;
    void *user;
    int (*broadcast)(void *user, void *data, size_t bytes, int from_rank);
    /* `all` receives `bytes` from each rank, in rank order. If this is NULL, ranks gather in the store. */
    int (*all_gather)(void *user, const void *mine, void *all, size_t bytes);
} s3ckpt_collective;
#define S3CKPT_COLLECTIVE(...) ((s3ckpt_collective){.struct_size = sizeof(s3ckpt_collective), __VA_ARGS__})

typedef struct s3ckpt_options {
    size_t struct_size;
    const char *name_template;   /* The default is "{step}steps". */
    int64_t keep;                /* Prune to this many after each commit. By default nothing is pruned. */
    const s3ckpt_policy *policy; /* Give this in place of `keep` for further rules. */
    const s3ckpt_s3_options *s3;

    /* With several ranks, give one of nccl_comm, collective and run_id. Ranks count within that group. */
    int rank;
    int world_size; /* The default is 1. With nccl_comm, the rank and the world size come from it. */
    int coordinator;
    void *nccl_comm; /* This is an ncclComm_t, which the root borrows. */
    const s3ckpt_collective *collective;
    const char *run_id; /* Get it from s3ckpt_new_run_id on one rank, anew for every open. */
    /* A stalled rank or GPU is waited for this long. It must be equal on all ranks. The default is 600. */
    double timeout_seconds;

    uint64_t memory_budget; /* This caps the staging memory. The default is a quarter of the rank's. */
    uint64_t part_size;     /* The default is 8 MiB to 1 GiB, by the shard's size and the world size. */
    int connections;        /* The default is 8 to 1,024, by ranks, processors and the measured rate. */
    int threads;            /* These checksum and compress. The default is the rank's processors, up to 16. */
    s3ckpt_compression compression;

    /* `log` and `progress` run on any thread, one call at a time, and must not call the library. */
    void *user;
    void (*log)(void *user, s3ckpt_log_level level, const char *message);
    void (*progress)(void *user, uint64_t bytes_done, uint64_t bytes_total); /* It counts one save or read. */
    /*
     * This is asked on the calling thread while a call waits. True ends that call with S3CKPT_CANCELLED. A
     * save that it was waiting for is cancelled too, unless the call was s3ckpt_job_wait or s3ckpt_flush.
     */
    bool (*interrupted)(void *user);

    s3ckpt_differing_replicas differing_replicas; /* This must be equal on all ranks. */
    int64_t longest_chain; /* An incremental step and all that it needs are at most so many saves: 2 to 64. */
    /*
     * Steps store only what has changed, and need earlier ones, which pruning then keeps. Named and
     * upload_only saves still stand alone. This must be equal on all ranks.
     */
    bool incremental;
} s3ckpt_options;
#define S3CKPT_OPTIONS(...) ((s3ckpt_options){.struct_size = sizeof(s3ckpt_options), __VA_ARGS__})

/* Opens s3://bucket/prefix or a directory, without contacting the store. Every rank calls it. */
S3CKPT_API s3ckpt_status s3ckpt_open(s3ckpt_root **root, const char *url, const s3ckpt_options *options,
                                     s3ckpt_error *error);

/*
 * Waits for saves in flight, and for at most 10 seconds for a sweep. It frees the root whatever happens, and
 * returns a failure not yet reported.
 */
S3CKPT_API s3ckpt_status s3ckpt_close(s3ckpt_root *root, s3ckpt_error *error);

#define S3CKPT_RUN_ID_SIZE 33
S3CKPT_API s3ckpt_status s3ckpt_new_run_id(char id[S3CKPT_RUN_ID_SIZE], s3ckpt_error *error);

/*
 * Acts as closing the root and opening it with this new run id would, but keeps its connections, credentials
 * and buffers. It is for callers that make each save a launch of its own. A root with a collective refuses
 * it. After any other failure, close the root.
 */
S3CKPT_API s3ckpt_status s3ckpt_relaunch(s3ckpt_root *root, const char *run_id, s3ckpt_error *error);

/*
 * A root with no `log` callback keeps up to 64 KiB of the warnings that belong to no report, such as that of
 * a failed sweep. This moves the oldest into `text`, cut to `size`, and returns false if there is none. The
 * `interrupted` callback may call it.
 */
S3CKPT_API bool s3ckpt_take_warning(s3ckpt_root *root, char *text, size_t size);

/* For several GPUs in one process, this names a GPU's stream, in place of the one given to calls. */
S3CKPT_API s3ckpt_status s3ckpt_use_stream(s3ckpt_root *root, int device, void *stream, s3ckpt_error *error);

/* ---- Describing state ---- */

typedef struct s3ckpt_state s3ckpt_state;

#define S3CKPT_MAX_DIMS 8

/* The low byte is DLPack's type code, the high byte the bits of one element. */
typedef enum s3ckpt_dtype {
    S3CKPT_I8 = 0x0800,
    S3CKPT_I16 = 0x1000,
    S3CKPT_I32 = 0x2000,
    S3CKPT_I64 = 0x4000,
    S3CKPT_U8 = 0x0801,
    S3CKPT_U16 = 0x1001,
    S3CKPT_U32 = 0x2001,
    S3CKPT_U64 = 0x4001,
    S3CKPT_F16 = 0x1002,
    S3CKPT_F32 = 0x2002,
    S3CKPT_F64 = 0x4002,
    S3CKPT_BF16 = 0x1004,
    S3CKPT_C32 = 0x2005,
    S3CKPT_C64 = 0x4005,
    S3CKPT_C128 = 0x8005,
    S3CKPT_BOOL = 0x0806,
    S3CKPT_F8_E4M3 = 0x080a,
    S3CKPT_F8_E4M3_FNUZ = 0x080b,
    S3CKPT_F8_E5M2 = 0x080c,
    S3CKPT_F8_E5M2_FNUZ = 0x080d,
    S3CKPT_F8_E8M0 = 0x080e,
    S3CKPT_F4_E2M1_X2 = 0x0811 /* An element is a byte that packs two values. */
} s3ckpt_dtype;

/* These return a name such as "bf16" and an element's bytes, or NULL and 0 for an unknown dtype. */
S3CKPT_API const char *s3ckpt_dtype_name(s3ckpt_dtype dtype);
S3CKPT_API size_t s3ckpt_dtype_size(s3ckpt_dtype dtype);

typedef enum s3ckpt_kind {
    S3CKPT_KIND_BLOB,  /* A blob is plain bytes. */
    S3CKPT_KIND_VALUE, /* A value is plain data, as tagged JSON. */
    S3CKPT_KIND_FILE,  /* A file is bytes whose name is a relative path. */
    S3CKPT_KIND_TENSOR
} s3ckpt_kind;

enum {
    S3CKPT_PER_RANK = 1 << 0,    /* Each rank has its own, which restores only on the same world size. */
    S3CKPT_FROM_RANK = 1 << 1,   /* A restore takes the copy of `from_rank`, on any world size. */
    S3CKPT_OPTIONAL = 1 << 2,    /* A restore skips it if the checkpoint has no copy for this rank. */
    S3CKPT_CAPTURE_NOW = 1 << 3, /* This GPU memory changes before the fence, as batch-norm buffers do. */
    S3CKPT_MUST_MATCH = 1 << 4,  /* Replicas that differ fail the save, however small they are. */
    S3CKPT_MAY_DIFFER = 1 << 5,  /* Large replicas that differ only warn, and replica 0 is saved whole. */
    /*
     * Tensors with this flag that are added alike, from the same memory, are stored once under all their
     * names. Every box of theirs, on each of its replicas, must be tied to the same names.
     */
    S3CKPT_TIED = 1 << 6
};

/*
 * These callbacks replace memory, for data in files or made on the fly. `offset` counts from where `data`
 * would point. Calls come from several threads at once, in any order, until the fence or the end of the read;
 * each covers whole elements, and `write` sees only verified bytes. They return 0 or an errno value.
 *
 * If calls are under way and none returns for `timeout_seconds`, a save fails with S3CKPT_TIMEOUT and ends
 * without them. They may still write to `data`, so keep what they use until they return, or
 * s3ckpt_job_captured is true.
 */
typedef struct s3ckpt_io {
    size_t struct_size;
    void *user;
    int (*read)(void *user, uint64_t offset, void *data, size_t bytes);
    int (*write)(void *user, uint64_t offset, const void *data, size_t bytes);
} s3ckpt_io;
#define S3CKPT_IO_CALLBACKS(...) ((s3ckpt_io){.struct_size = sizeof(s3ckpt_io), __VA_ARGS__})

/* A range is a run of elements in row-major order, as in a ZeRO shard. Any excess at the end is padding. */
typedef struct s3ckpt_range {
    int64_t start, count;
} s3ckpt_range;
#define S3CKPT_RANGE(start, count) (&(const s3ckpt_range){start, count})

/* This is one box of a tensor, in host or GPU memory. Add a name several times to hold several boxes. */
typedef struct s3ckpt_tensor {
    size_t struct_size;
    void *data;
    const s3ckpt_io *io;
    s3ckpt_dtype dtype;
    int ndim;
    int64_t shape[S3CKPT_MAX_DIMS]; /* This is the shape of the whole tensor. */
    const int64_t *offset;          /* The box starts here, by default at zeros. */
    const int64_t *extent;          /* The box has this size. By default it reaches to the end. */
    const int64_t *strides;         /* These count elements. By default the memory is row-major. */
    const s3ckpt_range *flat;       /* If this is set, `data` holds only these elements of the box. */
    /*
     * This is copy `replica` of `replicas`, counted from the lowest rank. Copies of up to 64 KiB that differ
     * are all kept, with a warning. Larger ones share the writing, must match, and must be all in GPU memory
     * or all outside it; `differing_replicas` and S3CKPT_MAY_DIFFER lift both rules.
     */
    int replica;
    int replicas;
    unsigned flags;
    int from_rank;
} s3ckpt_tensor;
#define S3CKPT_TENSOR(...) ((s3ckpt_tensor){.struct_size = sizeof(s3ckpt_tensor), __VA_ARGS__})
#define S3CKPT_DIMS(...) ((const int64_t[]){__VA_ARGS__})

/*
 * This is a blob, value or file. Without `replicas`, every rank that holds it writes it, and copies that
 * differ are all kept, with a warning. A restore needs the stored length: ask s3ckpt_checkpoint_find.
 */
typedef struct s3ckpt_blob {
    size_t struct_size;
    void *data;
    const s3ckpt_io *io;
    uint64_t length;
    s3ckpt_kind kind;
    int replica;
    int replicas;
    unsigned flags;
    int from_rank;
} s3ckpt_blob;
#define S3CKPT_BLOB(...) ((s3ckpt_blob){.struct_size = sizeof(s3ckpt_blob), __VA_ARGS__})

/*
 * A state names memory once, for any number of saves and restores, and may be freed during a save. It
 * remembers its first failed s3ckpt_add_*, and every save or restore of it then fails with the detail.
 *
 * A name is a path of keys joined by "/". In a string key, "%", "/", NUL and a leading "#" are written "%25",
 * "%2F", "%00" and "%23". An integer key is "#" and its digits.
 */
S3CKPT_API s3ckpt_status s3ckpt_state_new(s3ckpt_state **state);
S3CKPT_API void s3ckpt_state_free(s3ckpt_state *state);
S3CKPT_API s3ckpt_status s3ckpt_add_tensor(s3ckpt_state *state, const char *name,
                                           const s3ckpt_tensor *tensor);
S3CKPT_API s3ckpt_status s3ckpt_add_blob(s3ckpt_state *state, const char *name, const s3ckpt_blob *blob);
S3CKPT_API s3ckpt_status s3ckpt_add_bytes(s3ckpt_state *state, const char *name, void *data, size_t length,
                                          unsigned flags);
S3CKPT_API s3ckpt_status s3ckpt_add_int(s3ckpt_state *state, const char *name, int64_t *value);
S3CKPT_API s3ckpt_status s3ckpt_add_double(s3ckpt_state *state, const char *name, double *value);
/*
 * A binding calls this to say that the entries use a feature of docs/format.md, such as "python-trees". The
 * checkpoint lists it in `requires`, so a release without that feature asks for an upgrade. A feature that
 * this library does not know fails as a wrong s3ckpt_add_* does.
 */
S3CKPT_API s3ckpt_status s3ckpt_state_require(s3ckpt_state *state, const char *feature);
/* A rank that could not gather its state calls this. Saving the state then fails at once on all ranks. */
S3CKPT_API void s3ckpt_state_fail(s3ckpt_state *state, const char *message);

/* ---- Reports ---- */

/* A spread summarises one figure across the ranks. */
typedef struct s3ckpt_spread {
    double min, max, mean, median, deviation;
    int slowest_rank;
} s3ckpt_spread;

/* These split a save's time by what it was waiting for, so they add up to about its `seconds`. */
typedef struct s3ckpt_limits {
    double copy;          /* This is reading the state from a GPU, from memory or from files. */
    double processors;    /* This is checksumming, compressing, and sending with no processor to spare. */
    double network;       /* This is the link and the store, or the disk of a directory. */
    double throttling;    /* The store asked to slow down, or the rank kept to its share of the writes. */
    double cap;           /* This is max_bytes_per_second. */
    double earlier_saves; /* The root's earlier saves were still in flight. */
    double commit;        /* This is round trips to the store, waiting for other ranks, and pruning. */
} s3ckpt_limits;

/* This tells how much of a save has reached the store, in bytes before compression. */
typedef struct s3ckpt_progress {
    uint64_t bytes_done, bytes_total; /* These add up the ranks that are counted. */
    int world_size;
    int ranks_counted;
    int slowest_rank; /* Of those counted, this rank has sent the smallest fraction of its bytes. */
    int silent_rank;  /* This is the lowest rank that should have been heard from and has not, or -1. */
    double slowest_fraction;
    double age_seconds; /* The oldest of the ranks' figures is this old. */
} s3ckpt_progress;

/* A report describes one save or restore on this rank. The phases overlap, so their times do not add up. */
typedef struct s3ckpt_report {
    const char *name;
    int64_t step;
    bool skipped; /* The checkpoint existed, and the save was told to skip it. */
    uint64_t bytes;
    uint64_t stored_bytes;
    uint64_t metadata_bytes; /* A restore fetched so many bytes of metadata. */
    uint64_t requests;
    uint64_t retries;
    double seconds;
    double blocked_seconds; /* The caller spent this long in save, fence and wait. */
    double copy_seconds;    /* Capturing the memory took this long. */
    double transfer_seconds;
    double commit_seconds;
    s3ckpt_spread ranks;       /* This is the spread of transfer_seconds. */
    const char *warnings;      /* Each warning is a line. The text may be empty. */
    const char *receipt;       /* The receipt is empty unless the save was upload_only. */
    double store_wait_seconds; /* Of blocked_seconds, so many passed while uploads held all the staging
                                  memory. */
    uint64_t spare_bytes;      /* The save used so much of the spare GPU memory that it was lent. */
    bool failed;
    /* A save that succeeded names the largest of its `limits`, and says what to change. Others have "". */
    const char *limited_by;
    const char *advice;
    s3ckpt_limits limits;
    /* So many of `bytes` came from GPU memory that the stream waited for only at the fence. */
    uint64_t overlapped_bytes;
} s3ckpt_report;

/* ---- Saving ---- */

typedef struct s3ckpt_job s3ckpt_job;

#define S3CKPT_NO_STEP INT64_C(-1)
#define S3CKPT_LATEST INT64_C(-1)

typedef enum s3ckpt_if_exists { S3CKPT_REFUSE, S3CKPT_SKIP, S3CKPT_REPLACE } s3ckpt_if_exists;

typedef struct s3ckpt_save_options {
    size_t struct_size;
    const char *name;     /* A named checkpoint is never pruned. Its step may be S3CKPT_NO_STEP. */
    const char *metadata; /* This is a JSON object of up to 64 KiB. Only the coordinator's is stored. */
    s3ckpt_if_exists if_exists;
    bool blocking; /* Return only after the commit. Host memory then needs no snapshot. */
    bool rewind;   /* Start a new timeline, abandoning the higher steps. */
    bool urgent;   /* Cancel the saves in flight first. */
    /*
     * These are for callers that gather the ranks' results themselves. An upload_only save ends uncommitted,
     * with a receipt in its report. One rank then saves the same step with every rank's receipt, which adds
     * that call's state as further entries and commits.
     */
    bool upload_only;
    const char *const *receipts;
    size_t receipt_count;
    double deadline_seconds; /* This counts from the call. By default a save has no deadline. */
    /*
     * This lends spare GPU memory until s3ckpt_job_captured is true, or to the root's next save. The GPU's
     * part of the state is copied there, which is many times faster than to the host, and drains afterwards.
     * Such a save needs no fence: what does not fit goes to the host first, and the stream waits for that
     * too.
     */
    void *spare;
    uint64_t spare_size;
    /*
     * This runs on a thread of the library, once the state has been read and before anything can commit. It
     * may fail the save on all ranks, as when the state changed too early. It must not call the library.
     */
    s3ckpt_status (*confirm)(void *user, s3ckpt_error *error);
    void *confirm_user;
} s3ckpt_save_options;
#define S3CKPT_SAVE_OPTIONS(...)                                                                             \
    ((s3ckpt_save_options){.struct_size = sizeof(s3ckpt_save_options), __VA_ARGS__})

/*
 * Starts a save. Every rank calls it, in the same order. Host memory is captured before it returns. GPU
 * memory is captured in the order of `stream`, and must not change before s3ckpt_fence. `job` may be NULL;
 * otherwise free *job, which is NULL if this save failed. A rank's state may be empty, but if all are, the
 * commit fails with S3CKPT_INVALID.
 *
 * If an earlier save failed and no call has reported that yet, this save still starts and sets *job, and the
 * earlier failure is returned. That holds for a blocking save too, whose own result the job then tells.
 */
S3CKPT_API s3ckpt_status s3ckpt_save(s3ckpt_root *root, int64_t step, const s3ckpt_state *state, void *stream,
                                     const s3ckpt_save_options *options, s3ckpt_job **job,
                                     s3ckpt_error *error);

/*
 * Work queued on `stream` after this may change the state. The host waits only while the staging buffers have
 * no room for the rest of the snapshot. It fails only if that order could not be set up.
 */
S3CKPT_API s3ckpt_status s3ckpt_fence(s3ckpt_root *root, void *stream, s3ckpt_error *error);

/*
 * Starts to fault in the buffers that saving `state` needs, and for GPU memory to pin them, in the
 * background. Otherwise the first snapshot waits for that. `more_bytes` allows for state that does not exist
 * yet, such as an optimizer's moments. s3ckpt_resume does this by itself for a state with GPU memory.
 */
S3CKPT_API s3ckpt_status s3ckpt_reserve_ahead(s3ckpt_root *root, const s3ckpt_state *state,
                                              uint64_t more_bytes, s3ckpt_error *error);
/* Does the same, and waits for it. */
S3CKPT_API s3ckpt_status s3ckpt_reserve(s3ckpt_root *root, const s3ckpt_state *state, s3ckpt_error *error);

/* Finds the `spare_size` that holds all that this rank would copy of `state` from that GPU. It may be 0. */
S3CKPT_API s3ckpt_status s3ckpt_spare_size(s3ckpt_root *root, const s3ckpt_state *state, int device,
                                           uint64_t *size, s3ckpt_error *error);

/* Waits for every save in flight, and returns a failure not yet reported. */
S3CKPT_API s3ckpt_status s3ckpt_flush(s3ckpt_root *root, s3ckpt_error *error);

/* Sets *any on all ranks if one was `signalled`, as in pre-emption. All call it at the same steps. */
S3CKPT_API s3ckpt_status s3ckpt_any_rank(s3ckpt_root *root, bool signalled, bool *any, s3ckpt_error *error);

/* Returns the save's result, or S3CKPT_IN_PROGRESS after `seconds`. Zero polls; negative waits to the end. */
S3CKPT_API s3ckpt_status s3ckpt_job_wait(s3ckpt_job *job, double seconds, s3ckpt_error *error);
/* True once the save has ended. Unlike a wait, this does not count as reporting a failure. */
S3CKPT_API bool s3ckpt_job_done(s3ckpt_job *job);
/* True once the library has finished reading the state's memory, which may then be freed. */
S3CKPT_API bool s3ckpt_job_captured(s3ckpt_job *job);
/* Asks the save to stop, on all ranks. It may still commit, which s3ckpt_job_wait tells. */
S3CKPT_API void s3ckpt_job_cancel(s3ckpt_job *job);
/*
 * Tells how far the save is, without a request. The coordinator's job counts the other ranks too, once the
 * save has run for some seconds. Any other job counts only its own rank.
 */
S3CKPT_API s3ckpt_progress s3ckpt_job_progress(s3ckpt_job *job);
/* Returns NULL until the save has ended. */
S3CKPT_API const s3ckpt_report *s3ckpt_job_report(s3ckpt_job *job);
/* Frees the job without stopping its save. A job may outlive its root. */
S3CKPT_API void s3ckpt_job_free(s3ckpt_job *job);

/* ---- Restoring ---- */

typedef struct s3ckpt_checkpoint s3ckpt_checkpoint;

typedef struct s3ckpt_restore_options {
    size_t struct_size;
    const char *name; /* Restore the checkpoint of this name, and ignore the step. */
    bool rewind;      /* Send later saves to a new timeline, above those of earlier rewinds. */
    bool fallback;    /* If the checkpoint is damaged, take the next older one, and rewind. */
    /*
     * This runs on the calling thread for each checkpoint tried, and fills an empty state that replaces the
     * one passed. It may read from the checkpoint. If it returns S3CKPT_DAMAGED, the fallback applies.
     */
    s3ckpt_status (*prepare)(void *user, s3ckpt_checkpoint *checkpoint, s3ckpt_state *state,
                             s3ckpt_error *error);
    void *user;
} s3ckpt_restore_options;
#define S3CKPT_RESTORE_OPTIONS(...)                                                                          \
    ((s3ckpt_restore_options){.struct_size = sizeof(s3ckpt_restore_options), __VA_ARGS__})

/*
 * Fills the state from the latest checkpoint and sets *step. With no checkpoint it succeeds and changes
 * neither. Every rank calls it. For options such as a fallback, use s3ckpt_restore with S3CKPT_LATEST.
 */
S3CKPT_API s3ckpt_status s3ckpt_resume(s3ckpt_root *root, const s3ckpt_state *state, void *stream,
                                       int64_t *step, s3ckpt_error *error);

/*
 * Fills the state from `step`, or S3CKPT_LATEST. Every rank calls it; all take the same checkpoint, and all
 * fail if one does. Missing and mismatched entries are reported together, before this rank's memory is
 * written. After any other failure the memory may be partly written. `restored` may be NULL.
 */
S3CKPT_API s3ckpt_status s3ckpt_restore(s3ckpt_root *root, int64_t step, const s3ckpt_state *state,
                                        void *stream, const s3ckpt_restore_options *options,
                                        int64_t *restored, s3ckpt_error *error);

/* Returns the report of the last restore or resume that succeeded, or NULL. It is valid until the next. */
S3CKPT_API const s3ckpt_report *s3ckpt_restore_report(const s3ckpt_root *root);

/* ---- Looking into one checkpoint, on this rank alone ---- */

/* An incremental checkpoint keeps part of its bytes in this earlier save. This struct never grows. */
typedef struct s3ckpt_need {
    const char *name;
    const char *save_id;
} s3ckpt_need;

typedef struct s3ckpt_info {
    const char *name;
    const char *name_template; /* The template is empty for a named checkpoint. */
    const char *save_id;
    int64_t step;
    int64_t timeline; /* This starts at 1 and rises with each rewind. A named checkpoint has 0. */
    int64_t committed_ms;
    int world_size;
    uint64_t bytes;
    uint64_t stored_bytes;
    const char *metadata; /* The metadata is a JSON object. */
    s3ckpt_spread upload_seconds;
    const s3ckpt_policy *policy; /* Its save applied this policy. It is NULL if there was none. */
    /* A checkpoint that needs no other save stands alone. `stored_bytes` leaves out what its needs hold. */
    const s3ckpt_need *needs;
    size_t need_count;
} s3ckpt_info;

/* An entry that is not a tensor shows as one dimension of S3CKPT_U8. */
typedef struct s3ckpt_entry {
    const char *name;
    s3ckpt_kind kind;
    bool per_rank; /* If this is set, dtype, shape and bytes are those of the lowest rank's copy. */
    s3ckpt_dtype dtype;
    int ndim;
    int64_t shape[S3CKPT_MAX_DIMS];
    uint64_t bytes;
    uint64_t stored_bytes; /* This counts the bytes that all ranks stored. */
    uint64_t boxes;        /* It was saved in so many boxes or, if it is per rank, by so many ranks. */
    /*
     * The ranks' copies differed, and each is kept. A root of the same world size reads its rank's copy, and
     * shape and bytes are that copy's. Any other root, or a rank that held none, gets the lowest rank's.
     */
    bool differs;
    bool one_of_differing; /* The ranks' copies differed, and only the lowest rank's is kept. */
} s3ckpt_entry;

/* Opens `name` if that is given, else `step` or S3CKPT_LATEST. Close it before its root. */
S3CKPT_API s3ckpt_status s3ckpt_checkpoint_open(s3ckpt_checkpoint **checkpoint, s3ckpt_root *root,
                                                int64_t step, const char *name, s3ckpt_error *error);
S3CKPT_API void s3ckpt_checkpoint_close(s3ckpt_checkpoint *checkpoint);
S3CKPT_API const s3ckpt_info *s3ckpt_checkpoint_info(const s3ckpt_checkpoint *checkpoint);

/* Entries are sorted by name, bytewise. The getters return NULL where there is none. */
S3CKPT_API size_t s3ckpt_checkpoint_count(const s3ckpt_checkpoint *checkpoint);
S3CKPT_API const s3ckpt_entry *s3ckpt_checkpoint_entry(const s3ckpt_checkpoint *checkpoint, size_t index);
S3CKPT_API const s3ckpt_entry *s3ckpt_checkpoint_find(const s3ckpt_checkpoint *checkpoint, const char *name);

/*
 * Finds one rank's copy of an entry that is per rank or `differs`, or NULL if the rank has none. The result
 * is borrowed until the next such call.
 */
S3CKPT_API s3ckpt_status s3ckpt_checkpoint_find_rank(s3ckpt_checkpoint *checkpoint, const char *name,
                                                     int rank, const s3ckpt_entry **entry,
                                                     s3ckpt_error *error);

/* Visits the boxes that an entry was saved in. For a per-rank entry, offset and extent are NULL. */
S3CKPT_API void s3ckpt_checkpoint_boxes(const s3ckpt_checkpoint *checkpoint, const s3ckpt_entry *entry,
                                        void (*visit)(void *user, int rank, const int64_t *offset,
                                                      const int64_t *extent),
                                        void *user);

/* Fills the state, as s3ckpt_restore does, without involving other ranks or moving the timeline. */
S3CKPT_API s3ckpt_status s3ckpt_checkpoint_read(s3ckpt_checkpoint *checkpoint, const s3ckpt_state *state,
                                                void *stream, s3ckpt_error *error);

/*
 * Reads every byte, or with `quick` checks that every object is there with its size. `damaged`, which may be
 * NULL, is called on the calling thread for each entry in each damaged object; `entry` is NULL where none can
 * be named.
 */
S3CKPT_API s3ckpt_status s3ckpt_checkpoint_verify(s3ckpt_checkpoint *checkpoint, bool quick,
                                                  void (*damaged)(void *user, const char *key,
                                                                  const char *entry, const char *problem),
                                                  void *user, s3ckpt_error *error);

/* ---- Following a run ---- */

/*
 * A follower fetches each new latest checkpoint into its own copy of the chunks that it reads. From an
 * incremental run it fetches only what differs. It never moves the root's timeline.
 */
typedef struct s3ckpt_follower s3ckpt_follower;

typedef struct s3ckpt_follow_options {
    size_t struct_size;
    double poll_seconds;       /* It looks this often. The default is 1. */
    const char *prefix;        /* It also fetches, whole, every tensor whose name starts with this. */
    const char *mirror_folder; /* Its copy lies in nameless files here. By default it lies in memory. */
    /* This runs for each checkpoint, as in a restore. What it reads is part of the fetch. */
    s3ckpt_status (*prepare)(void *user, s3ckpt_checkpoint *checkpoint, s3ckpt_state *state,
                             s3ckpt_error *error);
    void *user;
} s3ckpt_follow_options;
#define S3CKPT_FOLLOW_OPTIONS(...)                                                                           \
    ((s3ckpt_follow_options){.struct_size = sizeof(s3ckpt_follow_options), __VA_ARGS__})

/* The state is borrowed, and may be NULL with `prepare` or `prefix`. Close the follower before its root. */
S3CKPT_API s3ckpt_status s3ckpt_follower_open(s3ckpt_follower **follower, s3ckpt_root *root,
                                              const s3ckpt_state *state, const s3ckpt_follow_options *options,
                                              s3ckpt_error *error);
S3CKPT_API void s3ckpt_follower_close(s3ckpt_follower *follower);

/*
 * Waits until the latest checkpoint is another than the one fetched last, and fetches it without touching the
 * state. Every rank calls it, and all get the same. Zero seconds looks once, and negative waits for ever.
 * *checkpoint is NULL if none came. Otherwise it is borrowed, and serves reads from the follower's copy,
 * until a later fetch finds another, even one that then fails.
 *
 * Once the store has answered, it outlasts outages and pruning, and passes over a damaged checkpoint. If the
 * time ends on such a failure, that is S3CKPT_IN_PROGRESS. It may be called again after any failure.
 */
S3CKPT_API s3ckpt_status s3ckpt_follower_fetch(s3ckpt_follower *follower, double seconds,
                                               s3ckpt_checkpoint **checkpoint, s3ckpt_error *error);
/* Fills all of the state from what was fetched, as a restore does, with no request and no other rank. */
S3CKPT_API s3ckpt_status s3ckpt_follower_apply(s3ckpt_follower *follower, void *stream, s3ckpt_error *error);
/* True if what the last fetch read of this entry differs from what the fetch before it read. */
S3CKPT_API bool s3ckpt_follower_changed(const s3ckpt_follower *follower, const char *name);
/* Returns NULL unless a checkpoint is held. The fetch took transfer_seconds, and applying blocked_seconds. */
S3CKPT_API const s3ckpt_report *s3ckpt_follower_report(s3ckpt_follower *follower);

/* ---- Listing and pruning ---- */

typedef enum s3ckpt_condition {
    S3CKPT_IS_COMMITTED,
    S3CKPT_IS_INCOMPLETE, /* It is a save in flight, or the remains of one. */
    S3CKPT_IS_DAMAGED     /* Its manifest is bad or too new, or objects are missing. */
} s3ckpt_condition;

typedef struct s3ckpt_item {
    const s3ckpt_info *info; /* Without a readable manifest, this has only what the keys tell. */
    s3ckpt_condition condition;
    bool pinned;
    bool deleted;       /* This prune or removal deleted it, or in a dry run would have. */
    const char *reason; /* This says why it is kept, deleted or damaged. It may be empty. */
    uint64_t freed_bytes;
    const s3ckpt_progress *progress; /* s3ckpt_list sets this for an unfinished save that has told any. */
} s3ckpt_item;

/*
 * Items come oldest first, and a series in the order of timeline and step. An unfinished or replaced save is
 * an incomplete item of its own, so a name may come more than once.
 */
typedef struct s3ckpt_listing s3ckpt_listing;
S3CKPT_API size_t s3ckpt_listing_count(const s3ckpt_listing *listing);
S3CKPT_API const s3ckpt_item *s3ckpt_listing_item(const s3ckpt_listing *listing, size_t index);
/* Returns the warnings, one on each line, or "". */
S3CKPT_API const char *s3ckpt_listing_warnings(const s3ckpt_listing *listing);
S3CKPT_API void s3ckpt_listing_free(s3ckpt_listing *listing);

/* Lists every checkpoint, of any series or named. With `quick`, it does not check for missing objects. */
S3CKPT_API s3ckpt_status s3ckpt_list(s3ckpt_root *root, bool quick, s3ckpt_listing **listing,
                                     s3ckpt_error *error);

/*
 * Applies the policy, or with NULL the root's own, to the root's series, and sweeps the remains of dead
 * saves. `listing` may be NULL. If the prune fails part way, *listing is still set, and tells what went.
 */
S3CKPT_API s3ckpt_status s3ckpt_prune(s3ckpt_root *root, const s3ckpt_policy *policy, bool dry_run,
                                      s3ckpt_listing **listing, s3ckpt_error *error);

/*
 * Prunes by the policy that the series' latest checkpoint with a policy recorded. A root without one is left
 * alone, with a warning. If `grace_seconds` is 0, the grace period is the recorded one, but at least 24 h.
 */
S3CKPT_API s3ckpt_status s3ckpt_prune_as_recorded(s3ckpt_root *root, double grace_seconds, bool dry_run,
                                                  s3ckpt_listing **listing, s3ckpt_error *error);

/*
 * These take `name` if that is given, else `step`. Pinning is S3CKPT_IN_DOUBT while a deleter that came first
 * has neither finished nor backed off. Removing a checkpoint that is pinned, or that another needs, is
 * S3CKPT_DENIED. Where the name has no checkpoint, its unfinished saves are removed.
 */
S3CKPT_API s3ckpt_status s3ckpt_pin(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error);
S3CKPT_API s3ckpt_status s3ckpt_unpin(s3ckpt_root *root, int64_t step, const char *name, s3ckpt_error *error);
S3CKPT_API s3ckpt_status s3ckpt_remove(s3ckpt_root *root, int64_t step, const char *name,
                                       s3ckpt_error *error);

/* Visits, in order, the URL of every root at or under this one that holds a checkpoint or its remains. */
S3CKPT_API s3ckpt_status s3ckpt_find_roots(s3ckpt_root *root, void (*visit)(void *user, const char *url),
                                           void *user, s3ckpt_error *error);

/* Visits, in order, the template of every series in the root, in a few requests however long they are. */
S3CKPT_API s3ckpt_status s3ckpt_find_series(s3ckpt_root *root,
                                            void (*visit)(void *user, const char *name_template), void *user,
                                            s3ckpt_error *error);

/* ---- Files and folders, in and out ---- */

/*
 * An entry whose name starts with S3CKPT_BOOKKEEPING only describes others. An import records that a path is
 * an empty or private folder, may be run, or may be read only by its owner or also by its group. Each such
 * attribute is an empty blob, named by one of these prefixes and the path's entry name.
 */
#define S3CKPT_BOOKKEEPING ".s3ckpt/"
#define S3CKPT_ATTR_FOLDER S3CKPT_BOOKKEEPING "folder/"
#define S3CKPT_ATTR_EXECUTABLE S3CKPT_BOOKKEEPING "executable/"
#define S3CKPT_ATTR_PRIVATE S3CKPT_BOOKKEEPING "private/"
#define S3CKPT_ATTR_GROUP_ONLY S3CKPT_BOOKKEEPING "group-only/"

/*
 * Saves a file or any folder, following symbolic links, as s3ckpt_save does. The tensors of a top-level
 * safetensors model become entries under their own names. The files have been read when it returns, so
 * deleting them does no harm. One that changes before then fails the save. So does a truncated model or a
 * missing shard, at any depth. Among several ranks, one rank's failure fails that one save on them all.
 */
S3CKPT_API s3ckpt_status s3ckpt_import(s3ckpt_root *root, int64_t step, const char *path,
                                       const s3ckpt_save_options *options, s3ckpt_job **job,
                                       s3ckpt_error *error);

typedef struct s3ckpt_export_options {
    size_t struct_size;
    /* These globs choose entries, by default all. Files follow the tensors unless a glob names a file. */
    const char *const *select;
    size_t select_count;
    const char *strip_prefix;
    s3ckpt_dtype dtype; /* Convert floating-point tensors to S3CKPT_F32, S3CKPT_BF16 or S3CKPT_F16. */
    bool overwrite;
    /* With a world size, only this rank's slice along `dim` is written, cut as torch.chunk does. */
    int rank;
    int world_size;
    int dim;
    uint64_t max_shard_bytes; /* By default the tensors go into one file. */
    const char *const *exclude;
    size_t exclude_count;
    bool no_sync; /* Write into the page cache, and do not wait. A power cut may then leave partial files. */

    void *user;
    /*
     * This counts the whole export, and its first call counts what an interrupted one left. It runs on any
     * thread, one call at a time, and must not call the library.
     */
    void (*progress)(void *user, uint64_t bytes_done, uint64_t bytes_total);
    /* This runs on the calling thread for each file, once all are in place. */
    void (*written)(void *user, const char *path, uint64_t bytes);
} s3ckpt_export_options;
#define S3CKPT_EXPORT_OPTIONS(...)                                                                           \
    ((s3ckpt_export_options){.struct_size = sizeof(s3ckpt_export_options), __VA_ARGS__})

/*
 * Writes a checkpoint to a folder or an s3:// prefix: imported files as they were, and a trainer's tensors as
 * safetensors beside its files. No partial file ever has its final name. The same call takes up an
 * interrupted export where it stopped. Until then, its unfinished uploads in a store stay open.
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

/* ---- Comparing and copying checkpoints ---- */

typedef struct s3ckpt_change {
    const char *name;
    int rank; /* This rank's copy changed, if both checkpoints keep one for each rank. Otherwise it is -1. */
    const s3ckpt_entry *before, *after; /* One is NULL if the entry was added or removed. */
    /* The rest is set for a tensor that kept its shape, if measures were asked for. */
    bool measured;
    uint64_t differing; /* So many elements differ: in their bits, or between two dtypes in their values. */
    /* These are the largest difference and the norm of all. They are infinite where a NaN came or went. */
    double largest, norm;
    double norm_before; /* This is the norm of the first checkpoint's finite values. */
} s3ckpt_change;

typedef struct s3ckpt_compare_options {
    size_t struct_size;
    bool measure;
    void *user;
    /* This runs on any thread, one call at a time, and must not call the library. */
    void (*progress)(void *user, uint64_t bytes_done, uint64_t bytes_total);
    /* This is required. It runs on the calling thread, in the order of the names, once all are compared. */
    void (*changed)(void *user, const s3ckpt_change *change);
} s3ckpt_compare_options;
#define S3CKPT_COMPARE_OPTIONS(...)                                                                          \
    ((s3ckpt_compare_options){.struct_size = sizeof(s3ckpt_compare_options), __VA_ARGS__})

/*
 * Compares the entries of these names bit for bit, however they were sharded, in at most 256 MiB of memory.
 * The checkpoints may be of different roots.
 */
S3CKPT_API s3ckpt_status s3ckpt_compare(s3ckpt_checkpoint *before, s3ckpt_checkpoint *after,
                                        const char *const *names, size_t count,
                                        const s3ckpt_compare_options *options, s3ckpt_error *error);

typedef struct s3ckpt_copied {
    bool skipped; /* The destination had the checkpoint already. */
    bool made_to_stand_alone;
    /* These went through this process, were copied by the store, and had arrived in an earlier attempt. */
    uint64_t streamed_bytes, server_bytes, resumed_bytes;
} s3ckpt_copied;

typedef struct s3ckpt_copy_options {
    size_t struct_size;
    bool quick; /* Check only that every object has arrived with its size, and do not read it back. */
    /* An incremental checkpoint goes on needing earlier saves, if the destination holds them all. */
    bool keep_needs;
    void *user;
    /*
     * This counts the stored bytes, and its first call counts what an interrupted copy left. It runs on any
     * thread, one call at a time, and must not call the library. The destination's own counts the reading
     * back.
     */
    void (*progress)(void *user, uint64_t bytes_done, uint64_t bytes_total);
    void (*copied)(void *user, const s3ckpt_copied *copied); /* It runs on the calling thread, at success. */
} s3ckpt_copy_options;
#define S3CKPT_COPY_OPTIONS(...)                                                                             \
    ((s3ckpt_copy_options){.struct_size = sizeof(s3ckpt_copy_options), __VA_ARGS__})

/*
 * Copies a checkpoint into another root, with its name, step, timeline and pin. It reads the copy back, and
 * commits it last. The same call takes up an interrupted copy. An incremental checkpoint is made to stand
 * alone. If another checkpoint has the name there, the result is S3CKPT_EXISTS. No policy is applied.
 */
S3CKPT_API s3ckpt_status s3ckpt_copy(s3ckpt_checkpoint *checkpoint, s3ckpt_root *destination,
                                     const s3ckpt_copy_options *options, s3ckpt_error *error);

/* ---- Diagnosis ---- */

typedef enum s3ckpt_verdict { S3CKPT_CHECK_PASSED, S3CKPT_CHECK_WARNED, S3CKPT_CHECK_FAILED } s3ckpt_verdict;

typedef struct s3ckpt_check {
    const char *name;
    s3ckpt_verdict verdict;
    const char *detail;
    const char *remedy; /* The remedy may be empty. */
} s3ckpt_check;

/* Tries everything that a run will need, reports each check, and cleans up. It fails if any check does. */
S3CKPT_API s3ckpt_status s3ckpt_diagnose(s3ckpt_root *root,
                                         void (*visit)(void *user, const s3ckpt_check *check), void *user,
                                         s3ckpt_error *error);

#ifdef __cplusplus
}

/*
 * ---- C++ ----
 *
 * C++ ends the life of a compound literal with its statement, so here the macros give objects that last. Name
 * a struct's fields in the order in which they are declared.
 */
#pragma GCC system_header /* Leaving fields out is the point of the macros, so it must not warn. */
extern "C++" {
#include <map>
#include <mutex>
#include <string>

namespace s3ckpt_detail
{
/* Returns a copy that lasts as long as the process. Equal values share one. */
template <typename Value> const Value *lasting(const Value &value)
{
    static std::mutex lock;
    static auto &copies = *new std::map<std::string, Value>;
    std::lock_guard<std::mutex> held(lock);
    return &copies.emplace(std::string(reinterpret_cast<const char *>(&value), sizeof value), value)
                .first->second;
}

struct dims {
    int64_t values[S3CKPT_MAX_DIMS];
};

template <typename... Numbers> const int64_t *dims_of(Numbers... numbers)
{
    return lasting(dims{{static_cast<int64_t>(numbers)...}})->values;
}
} /* namespace s3ckpt_detail */
}

#undef S3CKPT_DIMS
#undef S3CKPT_RANGE
#define S3CKPT_DIMS(...) (::s3ckpt_detail::dims_of(__VA_ARGS__))
#define S3CKPT_RANGE(start, count)                                                                           \
    (::s3ckpt_detail::lasting(s3ckpt_range{static_cast<int64_t>(start), static_cast<int64_t>(count)}))

/* Each use of a macro has its own struct in each thread, which keeps its value until that use runs again. */
#define S3CKPT_STRUCT(type, ...)                                                                             \
    (*[] {                                                                                                   \
        static thread_local type kept;                                                                       \
        return &kept;                                                                                        \
    }() = __extension__ type{.struct_size = sizeof(type), __VA_ARGS__})
#undef S3CKPT_S3_OPTIONS
#undef S3CKPT_POLICY
#undef S3CKPT_COLLECTIVE
#undef S3CKPT_OPTIONS
#undef S3CKPT_IO_CALLBACKS
#undef S3CKPT_TENSOR
#undef S3CKPT_BLOB
#undef S3CKPT_SAVE_OPTIONS
#undef S3CKPT_RESTORE_OPTIONS
#undef S3CKPT_EXPORT_OPTIONS
#undef S3CKPT_FOLLOW_OPTIONS
#undef S3CKPT_COMPARE_OPTIONS
#undef S3CKPT_COPY_OPTIONS
#define S3CKPT_S3_OPTIONS(...) S3CKPT_STRUCT(s3ckpt_s3_options, __VA_ARGS__)
#define S3CKPT_POLICY(...) S3CKPT_STRUCT(s3ckpt_policy, __VA_ARGS__)
#define S3CKPT_COLLECTIVE(...) S3CKPT_STRUCT(s3ckpt_collective, __VA_ARGS__)
#define S3CKPT_OPTIONS(...) S3CKPT_STRUCT(s3ckpt_options, __VA_ARGS__)
#define S3CKPT_IO_CALLBACKS(...) S3CKPT_STRUCT(s3ckpt_io, __VA_ARGS__)
#define S3CKPT_TENSOR(...) S3CKPT_STRUCT(s3ckpt_tensor, __VA_ARGS__)
#define S3CKPT_BLOB(...) S3CKPT_STRUCT(s3ckpt_blob, __VA_ARGS__)
#define S3CKPT_FOLLOW_OPTIONS(...) S3CKPT_STRUCT(s3ckpt_follow_options, __VA_ARGS__)
#define S3CKPT_SAVE_OPTIONS(...) S3CKPT_STRUCT(s3ckpt_save_options, __VA_ARGS__)
#define S3CKPT_RESTORE_OPTIONS(...) S3CKPT_STRUCT(s3ckpt_restore_options, __VA_ARGS__)
#define S3CKPT_EXPORT_OPTIONS(...) S3CKPT_STRUCT(s3ckpt_export_options, __VA_ARGS__)
#define S3CKPT_COMPARE_OPTIONS(...) S3CKPT_STRUCT(s3ckpt_compare_options, __VA_ARGS__)
#define S3CKPT_COPY_OPTIONS(...) S3CKPT_STRUCT(s3ckpt_copy_options, __VA_ARGS__)
#endif

#endif
