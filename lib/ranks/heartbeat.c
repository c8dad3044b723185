#include "ranks/heartbeat.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/size.h"
#include "engine/workers.h"
#include "ranks/notes.h"

enum { BEATS_PER_TIMEOUT = 5, BEAT_SIZES = 61, RANKS_NAMED = 16 };

struct heartbeat {
    struct ranks *ranks;
    struct workers *thread;
    struct task task;
    struct cancel closing;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    int depth;
    double due, last_beat;
};

static double beat_seconds(const struct ranks *ranks)
{
    return ranks->timeout_seconds / BEATS_PER_TIMEOUT;
}

static void beat(struct task *task)
{
    /* The size changes with each beat, since a listing's times can be too coarse to show it. */
    static const char filler[BEAT_SIZES];
    struct heartbeat *heartbeat = CONTAINER_OF(task, struct heartbeat, task);
    struct ranks *ranks = heartbeat->ranks;
    struct key key = note_key(ranks, "alive/%07d", ranks->rank);
    s3ckpt_error error;
    size_t beats = 0;
    pthread_mutex_lock(&heartbeat->lock);
    while (!atomic_load(&heartbeat->closing.requested)) {
        double left = heartbeat->depth ? heartbeat->due - clock_now() : 3600;
        /* A rank that has been stalled since its last beat sends the next one only when it moves again. */
        double stalled = watchdog_stalled_seconds(ranks->log->watchdog);
        if (left <= 0 && stalled > 0 && stalled > clock_now() - heartbeat->last_beat)
            left = MIN(beat_seconds(ranks) / 10, CANCEL_POLL_SECONDS);
        if (left > 0) {
            clock_wait(&heartbeat->changed, &heartbeat->lock, heartbeat->depth ? MIN(left, 1) : left);
            continue;
        }
        heartbeat->last_beat = clock_now();
        heartbeat->due = heartbeat->last_beat + beat_seconds(ranks);
        pthread_mutex_unlock(&heartbeat->lock);
        store_put_bytes(ranks->store, key.text, filler, ++beats % BEAT_SIZES,
                        &(struct call){.cancel = &heartbeat->closing, .error = &error});
        pthread_mutex_lock(&heartbeat->lock);
    }
    pthread_mutex_unlock(&heartbeat->lock);
}

struct heartbeat *heartbeat_new(struct ranks *ranks)
{
    struct heartbeat *heartbeat = malloc(sizeof *heartbeat);
    if (!heartbeat)
        return NULL;
    *heartbeat = (struct heartbeat){.ranks = ranks,
                                    .task.run = beat,
                                    .lock = PTHREAD_MUTEX_INITIALIZER,
                                    .changed = PTHREAD_COND_INITIALIZER};
    heartbeat->thread = workers_new("s3ckpt-heartbeat", 1, false);
    if (!heartbeat->thread) {
        free(heartbeat);
        return NULL;
    }
    workers_submit(heartbeat->thread, &heartbeat->task);
    return heartbeat;
}

void heartbeat_free(struct heartbeat *heartbeat)
{
    if (!heartbeat)
        return;
    pthread_mutex_lock(&heartbeat->lock);
    cancel_request(&heartbeat->closing);
    pthread_cond_signal(&heartbeat->changed);
    pthread_mutex_unlock(&heartbeat->lock);
    workers_free(heartbeat->thread);
    pthread_cond_destroy(&heartbeat->changed);
    pthread_mutex_destroy(&heartbeat->lock);
    free(heartbeat);
}

static void nest(struct heartbeat *heartbeat, int change)
{
    if (!heartbeat)
        return;
    LOCKED(&heartbeat->lock);
    if (!heartbeat->depth)
        heartbeat->due = clock_now() + beat_seconds(heartbeat->ranks) / 2;
    heartbeat->depth += change;
    pthread_cond_signal(&heartbeat->changed);
}

void heartbeat_start(struct heartbeat *heartbeat)
{
    nest(heartbeat, 1);
}

void heartbeat_stop(struct heartbeat *heartbeat)
{
    nest(heartbeat, -1);
}

s3ckpt_status liveness_begin(struct liveness *liveness, struct ranks *ranks, int first, int count,
                             s3ckpt_error *error)
{
    double now = clock_now();
    *liveness = (struct liveness){ranks, first, count, calloc((size_t)count, sizeof *liveness->watched),
                                  now + beat_seconds(ranks)};
    if (!liveness->watched)
        return fail_memory(error);
    for (int i = 0; i < count; i++)
        liveness->watched[i].last_sign = now;
    return S3CKPT_OK;
}

void liveness_end(struct liveness *liveness)
{
    free(liveness->watched);
    liveness->watched = NULL;
}

static s3ckpt_status see_beat(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct liveness *liveness = user;
    long rank = strtol(strrchr(item->key, '/') + 1, NULL, 10);
    (void)error;
    if (rank < liveness->first || rank - liveness->first >= liveness->count)
        return S3CKPT_OK;
    struct liveness_rank *watched = &liveness->watched[rank - liveness->first];
    uint64_t fingerprint = hash_mix((uint64_t)item->modified_ms) + item->size + 1;
    if (fingerprint != watched->fingerprint)
        watched->last_sign = clock_now();
    watched->fingerprint = fingerprint;
    return S3CKPT_OK;
}

s3ckpt_status liveness_check(struct liveness *liveness, const struct call *call)
{
    struct ranks *ranks = liveness->ranks;
    double now = clock_now();
    if (now < liveness->next_look)
        return S3CKPT_OK;
    struct key prefix =
        liveness->count == 1 ? note_key(ranks, "alive/%07d", liveness->first) : note_key(ranks, "alive/");
    TRY(ranks->store->ops->list(ranks->store, prefix.text, true, see_beat, liveness, call));
    liveness->next_look = clock_now() + beat_seconds(ranks);

    /* The others wait longer than the coordinator, so that they hear from it which rank is missing. */
    double patience = ranks->timeout_seconds * (is_coordinator(ranks) ? 1 : 1.5);
    int silent = 0;
    for (int i = 0; i < liveness->count; i++) {
        if (liveness->watched[i].arrived || now - liveness->watched[i].last_sign < patience)
            continue;
        if (++silent > 1) {
            if (silent <= RANKS_NAMED)
                error_append(call->error, ", %d", liveness->first + i);
            continue;
        }
        error_set(call->error, S3CKPT_TIMEOUT, "no sign of life for %g s from rank %d", patience,
                  liveness->first + i);
        if (call->error)
            call->error->rank = liveness->first + i;
    }
    if (!silent)
        return S3CKPT_OK;
    if (silent > RANKS_NAMED)
        error_append(call->error, " and %d more", silent - RANKS_NAMED);
    error_append(call->error,
                 "; check that every rank is running and makes the same calls, or raise the timeout");
    return S3CKPT_TIMEOUT;
}
