/*
 * One save on one rank. Each batch of its plan passes through these stages, which overlap:
 *
 *     capture.c   takes a block and copies the batch into it, from the GPU or the host; runs the scans
 *     encode.c    checksums its slices, and compresses those for which that pays
 *     stream.c    lays the batches end to end in order, cuts that into parts and uploads them
 *
 * finish.c takes a root's saves one at a time: it lets the uploads begin, waits for them, and commits.
 */
#ifndef SAVE_JOB_H
#define SAVE_JOB_H

#include "commit/commit.h"
#include "save/encode.h"
#include "save/plan.h"
#include "save/stream.h"

enum batch_stage { BATCH_PLANNED, BATCH_HELD_BACK, BATCH_COPIED, BATCH_ENCODED };

struct batch {
    struct task task;
    s3ckpt_job *job;
    const struct batch_plan *plan;
    struct slice *slices;
    char *block;
    struct device_mark *mark;
    enum batch_stage stage;
    bool with_copiers; /* It is queued for a copy thread or being copied, or was when the job detached. */
    int users;         /* the stream, and each part with bytes in it */
};

/* A root's threads and its saves in flight. The calling thread's. */
struct saver {
    struct workers *capture, *landing, *finish; /* one thread each, so each keeps the order of the saves */
    struct workers *copiers;
    s3ckpt_job *jobs; /* until they have ended and any failure is reported */
};

struct s3ckpt_job {
    /* Fixed once it has started. The root is not touched after `ended`. */
    s3ckpt_root *root;
    struct saver *saver;
    bool (*interrupted)(void *user);
    void *user;
    uint64_t process;
    bool blocking, skip, upload_only;
    int64_t rewind_asked_ms; /* the time of the call if it rewinds, or 0 */
    bool among_peers;        /* the ranks meet in the store, rather than through the caller */
    uint64_t devices;
    size_t batch_count, early_batches, scan_count, pool_blocks;
    double started;
    s3ckpt_job *next;
    struct task capture_task, finish_task;

    struct cancel cancel; /* the caller's, and the deadline */
    struct cancel stop;   /* also fires when a stage fails */
    struct traffic traffic;
    atomic_int owners;
    atomic_bool reported, abandoned;
    atomic_bool device_failed;

    /* The stages', and once they are idle the finisher's. */
    struct save_plan plan;
    struct batch *batches;
    uint64_t bytes_done; /* under the log's lock */

    /* The finisher's. */
    struct commit commit;
    ARRAY(struct receipt) receipts;
    struct key receipt;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    s3ckpt_error error;                                 /* the first failure */
    size_t tasks;                                       /* queued or running in any stage */
    size_t submitted;                                   /* batches that capture has dealt with */
    size_t window;                                      /* the most blocks that it holds; never shrinks */
    size_t host_copies, callback_copies, device_copies; /* batches under way, and scans not yet ended */
    bool hurry;        /* somebody waits for the capture, so stop pacing it */
    bool holding_back; /* the caller waits for host copies, so encoding leaves them the processors */
    bool captured, ended;
    size_t scans_with_copiers; /* queued for a copy thread, or running */
    size_t memory_readers;     /* The number of copy threads that are reading host memory now. */
    /* The save ended without waiting for a hung read callback. Each task that was left owns the job. */
    bool detached;
    struct encoding encoding;
    struct stream stream;
    s3ckpt_report report;
};

/* Keeps the first failure, and stops every stage. */
void job_fail(s3ckpt_job *job, const s3ckpt_error *error);
/* False once the job has stopped; a cancel or deadline then becomes its failure. Without the lock. */
bool job_going(s3ckpt_job *job);

/* With the lock held. Each submitted task ends with job_task_ended, and touches nothing after unlocking. */
void job_submit(s3ckpt_job *job, struct workers *workers, struct task *task, void (*run)(struct task *));
void job_task_ended(s3ckpt_job *job);

/* These two run on the calling thread. Cancels the root's saves before this one. */
void job_cancel_earlier(const s3ckpt_job *job);
/* Waits, with the lock held, until `done` or the end. An interrupt cancels the job, and any that hold it up.
 */
s3ckpt_status job_await(s3ckpt_job *job, bool (*done)(const s3ckpt_job *), struct cancel *cancel,
                        s3ckpt_error *error);
bool job_has_ended(const s3ckpt_job *job);
bool job_is_captured(const s3ckpt_job *job);

/* Waits for the job to end, with no lock held, and leaves it going if the wait is cut short. */
s3ckpt_status job_watch(s3ckpt_job *job, double seconds, struct cancel *cancel, s3ckpt_error *error);
void job_release(s3ckpt_job *job);

void finish_run(struct task *task);

#endif
