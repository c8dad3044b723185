/* Threads that run tasks in the order submitted. Every thread of the library is one of these. */
#ifndef PIPELINE_WORKERS_H
#define PIPELINE_WORKERS_H

#include "base/call.h"

struct workers;

/* Embed it in what the task works on. It is not touched again once `run` has begun. */
struct task {
    void (*run)(struct task *task);
    struct task *next;
};

/*
 * Starts one thread, and more up to `limit` as tasks wait. They take no signals. `yielding` ones give way to
 * the trainer's threads. NULL if memory or threads ran out.
 */
struct workers *workers_new(const char *name, int limit, bool yielding);
/* Runs what is queued first. Takes NULL. */
void workers_free(struct workers *workers);
void workers_submit(struct workers *workers, struct task *task);
/* Runs a function on a thread that nobody waits for. If no thread can be started, it does not run. */
void workers_run_detached(void *(*run)(void *), void *argument);

/*
 * Runs `work` for 0 to count - 1, on the workers and on the calling thread, so a task may call it too. Each
 * gets a call with an error of its own. The first failure cancels the rest and is returned.
 */
typedef s3ckpt_status indexed_work(void *user, size_t index, const struct call *call);
s3ckpt_status workers_each(struct workers *workers, size_t count, indexed_work *work, void *user,
                           const struct call *call);
/* The same, with at most `width` at a time. */
s3ckpt_status workers_each_within(struct workers *workers, size_t width, size_t count, indexed_work *work,
                                  void *user, const struct call *call);

#endif
