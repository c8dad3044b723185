/*
 * A job is one save on one rank. Its plan cuts the state into batches, each of which fills one staging block.
 * The batches flow through a pipeline, whose three parts run at the same time:
 *
 *     capture.c   has copy.c fill a batch's block, from the GPU or the host
 *     encode.c    checksums the batch, and compresses it where that pays
 *     stream.c    lays the batches end to end, cuts that into parts, and uploads the parts
 *
 * Meanwhile the commit thread takes the job through its states, in run.c. What may run next, in the pipeline
 * and on the commit thread, is decided in schedule.c alone.
 */
#ifndef SAVE_JOB_H
#define SAVE_JOB_H

#include "engine/engine.h"
#include "save/limits.h"
#include "save/peers.h"
#include "save/plan.h"
#include "save/reporter.h"
#include "save/saver.h"

enum job_state {
    JOB_QUEUED,        /* Earlier saves have the commit thread. Capturing and encoding have begun. */
    JOB_ADMITTING,     /* It finds its place in the series, and checks that its name is free. */
    JOB_UPLOADING,     /* Parts go to the store until the pipeline is empty. */
    JOB_STORING_INDEX, /* It completes its objects and stores its index, which yields its receipt. */
    JOB_COMMITTING,    /* It gathers the receipts and writes the manifest, or waits for the rank that does. */
    JOB_PRUNING,       /* It is committed, and the retention policy is being applied. */
    JOB_FAILING,       /* It tells the other ranks, lets the pipeline drain, and deletes what it stored. */
    JOB_ENDED          /* Its result and report are final, and it no longer touches the root. */
};

enum batch_state { BATCH_PLANNED, BATCH_CAPTURED, BATCH_ENCODED };

struct batch {
    struct task task;
    s3ckpt_job *job;
    const struct batch_plan *plan;
    struct slice *slices;
    char *block;
    char *spare; /* If this is set, the batch lies here in GPU memory until it has drained to its block. */
    /* The GPU reaches the mark when it has filled the blocks of `marked` batches, from this one on. */
    struct device_mark *mark;
    size_t marked;
    bool permuted; /* Some of its bytes come from the GPU in another order than they are stored in. */
    enum batch_state state;
    bool with_copiers; /* A copy thread has it queued or in hand, or had when the job detached. */
    int users;         /* The stream counts as one, and so does each part with bytes in the block. */
};

struct capture {
    size_t submitted;                                   /* This many batches have begun to be copied. */
    size_t host_copies, callback_copies, device_copies; /* These count unfinished copies and scans. */
    size_t scans_with_copiers;                          /* Copy threads have these queued or in hand. */
    size_t memory_readers;                              /* This many copy threads are reading host memory. */
    size_t hurried;      /* Somebody waits for this many batches, so their copies are no longer paced. */
    bool pool_exhausted; /* The capture has had to wait for a staging block. */
    bool done;           /* The caller may change or free its memory. */
};

/* The caller lends this GPU memory for the snapshot. Without any, `size` is 0. */
struct spare {
    char *data;
    uint64_t size;
    int device;
};

static inline bool spare_overlaps(const struct spare *spare, uint64_t address, uint64_t size)
{
    return address < (uintptr_t)spare->data + spare->size && (uintptr_t)spare->data < address + size;
}

struct encoding {
    size_t next; /* This batch is the next to be encoded. */
    int running; /* This many batches are queued or being encoded. */
};

struct stream {
    uint64_t part_size;
    size_t next_batch; /* This batch is the next to be cut into parts. */
    ARRAY(struct data_object) objects;
    struct stream_part *filling;
    ARRAY(struct stream_part *) waiting; /* These parts are full, and wait for a connection. */
    size_t parts_running, parts_ended, blocks_released;
    uint64_t stored_bytes;
};

struct s3ckpt_job {
    /* These do not change once the job has started. */
    struct engine *engine;
    struct saver *saver;
    bool (*interrupted)(void *user); /* These three are copies, since a job may outlive its root. */
    void *user;
    uint64_t process;
    double started;
    s3ckpt_job *next;
    struct task capture_task, commit_task;
    bool blocking, skip, upload_only;
    bool urgent;             /* The process may be about to end. */
    bool among_peers;        /* The ranks meet in the store, rather than through the caller's receipts. */
    int64_t rewind_asked_ms; /* This is the time of the call if it rewinds, and otherwise 0. */
    s3ckpt_status (*confirm)(void *user, s3ckpt_error *error);
    void *confirm_user;
    /* These are copied from the plan, which is freed at the end. They stay 0 if planning fails. */
    size_t batch_count, early_batches, scan_count, pool_blocks;
    uint64_t devices, early_devices;
    struct spare spare;
    size_t spare_batches; /* So many batches, the last ones, go through the spare memory and need no fence. */
    uint64_t fenced_devices; /* These GPUs have other batches. */

    /* Any thread may use these. */
    struct cancel cancel; /* It fires when the caller cancels, or at the deadline. */
    struct cancel stop;   /* It fires with `cancel`, and at the first failure. */
    struct traffic traffic;
    atomic_int owners;
    atomic_bool reported, cancelled_by_caller, device_failed;

    /* The pipeline's threads write these, and the commit thread reads them once the pipeline is idle. */
    struct save_plan plan;
    struct batch *batches;
    uint64_t bytes_done; /* The log's lock guards this. */

    /* These belong to the commit thread. */
    struct commit commit;
    struct peers peers;
    ARRAY(struct receipt) receipts; /* The caller passed these, if this job commits for other ranks. */
    struct receipt receipt;
    struct key receipt_text;
    struct reuse reuse;       /* The encoders read this once the save is admitted. */
    uint64_t shadow_budget;   /* Staging leaves so much of the memory budget. */
    double uploaded, decided; /* These are times by clock_now, or 0. */

    /* The lock guards the rest. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum job_state state;
    s3ckpt_error error; /* This is the first failure. */
    size_t tasks;       /* This many tasks are queued or running in the pipeline. */
    size_t connections; /* At most this many parts are sent at once. */
    size_t window;      /* The job holds at most this many staging blocks. */
    bool detached;      /* It ended without waiting for a hung read callback, whose tasks now own it. */
    struct capture capture;
    struct encoding encoding;
    struct stream stream;
    struct progress_reporter reporter;
    struct limit_clock limit_clock;
    s3ckpt_report report;
};

/* The commit thread runs this `commit_task`, in run.c. It gives up one ownership of the job when it ends. */
void job_run(struct task *task);
/* Keeps the first failure, and stops the pipeline. */
void job_fail(s3ckpt_job *job, const s3ckpt_error *error);
/* Returns false once the job has stopped. A cancellation or a deadline then becomes its failure. */
bool job_going(s3ckpt_job *job);
void job_free_plan(s3ckpt_job *job);
/* Gives up one ownership. The last owner frees the job. */
void job_release(s3ckpt_job *job);

/* The trainer's thread calls this to cancel the root's saves that began before this one. */
void job_cancel_earlier(const s3ckpt_job *job);
/* Waits for the job to end, for ever if `seconds` is negative. The job goes on if the wait is cut short. */
s3ckpt_status job_watch(s3ckpt_job *job, double seconds, struct cancel *cancel, s3ckpt_error *error);

/* ---- Hold the job's lock for these ---- */

void job_submit(s3ckpt_job *job, struct workers *workers, struct task *task, void (*run)(struct task *));
/* Every task ends with this. It schedules what comes next and unlocks, after which the job may be gone. */
void job_end_task(s3ckpt_job *job);
/*
 * Waits on the trainer's thread until the job is `done`, or with NULL until it has ended. An interrupt
 * cancels the job, and any earlier ones that hold it up.
 */
s3ckpt_status job_await(s3ckpt_job *job, bool (*done)(const s3ckpt_job *), struct cancel *cancel,
                        s3ckpt_error *error);

#endif
