/* Workers are threads that run tasks in the order submitted. Every thread of the library is one of these. */
#ifndef ENGINE_WORKERS_H
#define ENGINE_WORKERS_H

#include "base/call.h"

struct workers;

#define fail_threads(error) fail(error, S3CKPT_NO_MEMORY, "out of memory, or cannot start threads")

/* Embed a task in the struct that it works on. The workers do not touch it again once `run` has begun. */
struct task {
    void (*run)(struct task *task);
    struct task *next;
};

/*
 * Starts one thread, and more up to `limit` as tasks wait. They take no signals, and with `yielding` they run
 * at a lower priority than the trainer's threads. Returns NULL if memory or threads run out.
 */
struct workers *workers_new(const char *name, int limit, bool yielding);
/* Runs the tasks that are still queued, and then ends the threads. It accepts NULL. */
void workers_free(struct workers *workers);
/* Makes workers_each use fewer threads than the limit. Call it before any work. */
void workers_set_width(struct workers *workers, int width);
void workers_submit(struct workers *workers, struct task *task);
/* Runs a function on a thread that nobody waits for. If no thread can be started, it does not run. */
void workers_run_detached(void *(*run)(void *), void *argument);
/*
 * Runs a function on a thread, and waits for it unless its `progress` stands still for `seconds`. It then
 * goes on alone, so it must own all that it uses. If no thread can be started, it runs on this one.
 */
void workers_run_unless_stuck(void (*run)(void *user, atomic_uint *progress), void *user, double seconds);

/*
 * Runs `work` for the indexes 0 to count - 1. The calling thread takes part, so a task may call this too.
 * Each run gets a call with an error of its own. The first failure cancels the rest and is returned.
 */
typedef s3ckpt_status indexed_work(void *user, size_t index, const struct call *call);
s3ckpt_status workers_each(struct workers *workers, size_t count, indexed_work *work, void *user,
                           const struct call *call);
/* Does the same with as many at a time as `width` returns. It is asked again whenever one has ended. */
typedef size_t work_width(void *user);
s3ckpt_status workers_each_within(struct workers *workers, work_width *width, size_t count,
                                  indexed_work *work, void *user, const struct call *call);

typedef s3ckpt_status side_work(void *user, const struct call *call);

/* A side task is one piece of work whose result the caller collects later. Its members are private. */
struct side_task {
    struct task task;
    struct workers *workers; /* This is NULL unless the task has been started and not yet finished. */
    side_work *work;
    void *user;
    struct cancel cancel;
    struct traffic *traffic;
    s3ckpt_error error;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool done;
};

/*
 * Starts `work` on a worker, beside whatever the caller does next. It follows the call's cancel and counts in
 * its traffic, but has an error of its own. The task must stay in place until it is finished or abandoned.
 */
void side_start(struct side_task *side, struct workers *workers, side_work *work, void *user,
                const struct call *call);
/*
 * Waits for the work, or runs it here if no worker has begun. It returns `own` if that is a failure, and
 * otherwise the work's result. A task that is zeroed or already finished counts as a success.
 */
s3ckpt_status side_finish(struct side_task *side, s3ckpt_status own, s3ckpt_error *error);
/* Cancels the work, and waits for it to end. */
void side_abandon(struct side_task *side);

#endif
