#include "engine/workers.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/size.h"
#include "s3/runtime.h"

enum { YIELDING_NICENESS = 5 };

struct workers {
    const char *name;
    int limit, width;
    bool yielding;
    /* This is fixed at the start, since a thread inherits the niceness of the worker that starts it. */
    int niceness;

    pthread_mutex_t lock;
    pthread_cond_t wake;
    struct task *first, **last;
    int queued, idle, started;
    bool closing;
    pthread_t threads[];
};

static void *serve(void *argument)
{
    struct workers *workers = argument;
    pthread_setname_np(pthread_self(), workers->name);
    if (workers->yielding) /* On Linux this sets only the calling thread's niceness. */
        setpriority(PRIO_PROCESS, 0, workers->niceness);
    pthread_mutex_lock(&workers->lock);
    while (workers->first || !workers->closing) {
        struct task *task = workers->first;
        if (!task) {
            pthread_cond_wait(&workers->wake, &workers->lock);
            continue;
        }
        workers->first = task->next;
        if (!workers->first)
            workers->last = &workers->first;
        workers->queued--;
        workers->idle--;
        pthread_mutex_unlock(&workers->lock);
        task->run(task);
        pthread_mutex_lock(&workers->lock);
        workers->idle++;
    }
    pthread_mutex_unlock(&workers->lock);
    runtime_end_thread();
    return NULL;
}

static bool start_without_signals(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void workers_run_detached(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    if (start_without_signals(&thread, run, argument))
        pthread_detach(thread);
}

struct errand {
    void (*run)(void *user, atomic_uint *progress);
    void *user;
    atomic_uint progress;
    atomic_int owners; /* The last of the two threads to let go frees it. */
};

static void leave_errand(struct errand *errand)
{
    if (atomic_fetch_sub(&errand->owners, 1) == 1)
        free(errand);
}

static void *run_errand(void *argument)
{
    struct errand *errand = argument;
    errand->run(errand->user, &errand->progress);
    leave_errand(errand);
    return NULL;
}

void workers_run_unless_stuck(void (*run)(void *user, atomic_uint *progress), void *user, double seconds)
{
    pthread_t thread;
    struct errand *errand = malloc(sizeof *errand);
    if (errand)
        *errand = (struct errand){run, user, 0, 2};
    if (!errand || !start_without_signals(&thread, run_errand, errand)) {
        atomic_uint unwatched = 0;
        free(errand);
        run(user, &unwatched);
        return;
    }
    unsigned seen = 0;
    for (double moved = clock_now(); atomic_load(&errand->owners) == 2 && clock_now() - moved < seconds;
         clock_sleep(0.0005)) {
        unsigned progress = atomic_load(&errand->progress);
        moved = progress == seen ? moved : clock_now();
        seen = progress;
    }
    if (atomic_load(&errand->owners) == 1)
        pthread_join(thread, NULL);
    else
        pthread_detach(thread);
    leave_errand(errand);
}

/* Hold the lock. If this fails, the threads that already exist do the work. */
static bool start_thread(struct workers *workers)
{
    bool started = start_without_signals(&workers->threads[workers->started], serve, workers);
    workers->started += started;
    workers->idle += started;
    return started;
}

struct workers *workers_new(const char *name, int limit, bool yielding)
{
    struct workers *workers = calloc(1, sizeof *workers + (size_t)limit * sizeof(pthread_t));
    if (!workers)
        return NULL;
    *workers = (struct workers){.name = name,
                                .limit = limit,
                                .width = limit,
                                .yielding = yielding,
                                .niceness = getpriority(PRIO_PROCESS, 0) + YIELDING_NICENESS,
                                .last = &workers->first,
                                .lock = PTHREAD_MUTEX_INITIALIZER,
                                .wake = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&workers->lock);
    bool started = start_thread(workers);
    pthread_mutex_unlock(&workers->lock);
    if (started)
        return workers;
    free(workers);
    return NULL;
}

void workers_free(struct workers *workers)
{
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_cond_broadcast(&workers->wake);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->started; i++)
        pthread_join(workers->threads[i], NULL);
    pthread_cond_destroy(&workers->wake);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}

void workers_set_width(struct workers *workers, int width)
{
    workers->width = width;
}

void workers_submit(struct workers *workers, struct task *task)
{
    LOCKED(&workers->lock);
    task->next = NULL;
    *workers->last = task;
    workers->last = &task->next;
    if (++workers->queued > workers->idle && workers->started < workers->limit && !workers->closing)
        start_thread(workers);
    pthread_cond_signal(&workers->wake);
}

/* This is the shared state of one call of workers_each. */
struct parallel_loop {
    struct workers *workers;
    work_width *width;
    indexed_work *work;
    void *user;
    size_t count;
    struct traffic *traffic;
    struct cancel cancel;

    pthread_mutex_t lock; /* It guards the members below. */
    pthread_cond_t ended;
    size_t next, helping;
    struct task *spare; /* These helpers are neither queued nor running. */
    s3ckpt_error error;
};

struct helper {
    struct task task;
    struct parallel_loop *loop;
};

/*
 * Works until nothing is left, and calls in more helpers as the width allows. A helper also stops once there
 * are too many. Hold the loop's lock.
 */
static void take_turns(struct parallel_loop *loop, bool helper)
{
    s3ckpt_error error;
    struct call call = {&loop->cancel, loop->traffic, &error};
    while (loop->next < loop->count && !loop->error.status) {
        size_t width = loop->width ? loop->width(loop->user) : (size_t)loop->workers->width;
        if (helper && loop->helping >= width)
            return;
        size_t index = loop->next++;
        for (size_t left = loop->count - loop->next; left && loop->spare && loop->helping + 1 < width;
             left--) {
            loop->helping++;
            struct task *task = loop->spare;
            loop->spare = task->next;
            workers_submit(loop->workers, task);
        }
        pthread_mutex_unlock(&loop->lock);
        s3ckpt_status status = cancel_check(&loop->cancel, &error);
        if (!status)
            status = loop->work(loop->user, index, &call);
        pthread_mutex_lock(&loop->lock);
        if (status && !loop->error.status) {
            loop->error = error;
            loop->error.status = status;
            cancel_request(&loop->cancel);
        }
    }
}

static void help(struct task *task)
{
    struct parallel_loop *loop = CONTAINER_OF(task, struct helper, task)->loop;
    LOCKED(&loop->lock);
    take_turns(loop, true);
    loop->helping--;
    task->next = loop->spare;
    loop->spare = task;
    pthread_cond_signal(&loop->ended);
}

static bool helps_loop(const struct task *task, const void *loop)
{
    return task->run == help && CONTAINER_OF(task, struct helper, task)->loop == loop;
}

/* Takes back and counts the chosen tasks that have not begun, which may be queued behind long uploads. */
static size_t withdraw(struct workers *workers, bool (*chosen)(const struct task *, const void *),
                       const void *user)
{
    size_t withdrawn = 0;
    LOCKED(&workers->lock);
    struct task **link = &workers->first;
    while (*link) {
        if (chosen(*link, user)) {
            *link = (*link)->next;
            workers->queued--;
            withdrawn++;
        } else {
            link = &(*link)->next;
        }
    }
    workers->last = link;
    return withdrawn;
}

s3ckpt_status workers_each(struct workers *workers, size_t count, indexed_work *work, void *user,
                           const struct call *call)
{
    return workers_each_within(workers, NULL, count, work, user, call);
}

s3ckpt_status workers_each_within(struct workers *workers, work_width *width, size_t count,
                                  indexed_work *work, void *user, const struct call *call)
{
    struct parallel_loop loop = {.workers = workers,
                                 .width = width,
                                 .work = work,
                                 .user = user,
                                 .count = count,
                                 .traffic = call->traffic,
                                 .cancel = {.parent = call->cancel},
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .ended = PTHREAD_COND_INITIALIZER};
    size_t helper_count = MAX(MIN(count, (size_t)workers->limit), 1) - 1;
    struct helper *helpers = helper_count ? calloc(helper_count, sizeof *helpers) : NULL;
    for (size_t i = 0; helpers && i < helper_count; i++) {
        helpers[i] = (struct helper){.task = {.run = help, .next = loop.spare}, .loop = &loop};
        loop.spare = &helpers[i].task;
    }
    pthread_mutex_lock(&loop.lock);
    take_turns(&loop, false);
    if (loop.helping)
        loop.helping -= withdraw(workers, helps_loop, &loop);
    while (loop.helping)
        cancel_wait(&loop.cancel, &loop.ended, &loop.lock, NULL); /* This passes an interrupt on. */
    pthread_mutex_unlock(&loop.lock);
    pthread_cond_destroy(&loop.ended);
    pthread_mutex_destroy(&loop.lock);
    free(helpers);
    return loop.error.status ? error_copy(call->error, &loop.error) : S3CKPT_OK;
}

static void run_side(struct task *task)
{
    struct side_task *side = CONTAINER_OF(task, struct side_task, task);
    s3ckpt_status status = cancel_check(&side->cancel, &side->error);
    if (!status)
        status = side->work(side->user, &(struct call){&side->cancel, side->traffic, &side->error});
    LOCKED(&side->lock);
    side->error.status = status;
    side->done = true;
    pthread_cond_signal(&side->ended);
}

void side_start(struct side_task *side, struct workers *workers, side_work *work, void *user,
                const struct call *call)
{
    *side = (struct side_task){.task.run = run_side,
                               .workers = workers,
                               .work = work,
                               .user = user,
                               .cancel.parent = call->cancel,
                               .traffic = call->traffic,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .ended = PTHREAD_COND_INITIALIZER};
    workers_submit(workers, &side->task);
}

static bool is_task(const struct task *task, const void *wanted)
{
    return task == wanted;
}

s3ckpt_status side_finish(struct side_task *side, s3ckpt_status own, s3ckpt_error *error)
{
    if (!side->workers)
        return own;
    if (withdraw(side->workers, is_task, &side->task))
        run_side(&side->task);
    pthread_mutex_lock(&side->lock);
    while (!side->done)
        cancel_wait(&side->cancel, &side->ended, &side->lock, NULL); /* This passes an interrupt on. */
    pthread_mutex_unlock(&side->lock);
    pthread_cond_destroy(&side->ended);
    pthread_mutex_destroy(&side->lock);
    side->workers = NULL;
    return own || !side->error.status ? own : error_copy(error, &side->error);
}

void side_abandon(struct side_task *side)
{
    cancel_request(&side->cancel);
    side_finish(side, S3CKPT_OK, NULL);
}
