#include "notes/pulse.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/size.h"
#include "notes/notes.h"

enum { BEATS_PER_TIMEOUT = 5, BEAT_SIZES = 61, RANKS_NAMED = 16 };

struct pulse {
    s3ckpt_root *root;
    struct workers *thread;
    struct task task;
    struct cancel closing;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    int depth;
    double due, last_beat;
};

static double beat_seconds(const s3ckpt_root *root)
{
    return root->options.timeout_seconds / BEATS_PER_TIMEOUT;
}

static void beat(struct task *task)
{
    /* The size changes with each beat, since a listing's times can be too coarse to show it. */
    static const char filler[BEAT_SIZES];
    struct pulse *pulse = CONTAINER_OF(task, struct pulse, task);
    s3ckpt_root *root = pulse->root;
    struct key key = note_key(root, "alive/%07d", root->options.rank);
    s3ckpt_error error;
    size_t beats = 0;
    pthread_mutex_lock(&pulse->lock);
    while (!atomic_load(&pulse->closing.requested)) {
        double left = pulse->depth ? pulse->due - clock_now() : 3600;
        /* A rank that has been stalled since its last beat sends the next one only when it moves again. */
        double stalled = watchdog_stalled_seconds(&root->watchdog);
        if (left <= 0 && stalled > 0 && stalled > clock_now() - pulse->last_beat)
            left = MIN(beat_seconds(root) / 10, CANCEL_POLL_SECONDS);
        if (left > 0) {
            clock_wait(&pulse->changed, &pulse->lock, pulse->depth ? MIN(left, 1) : left);
            continue;
        }
        pulse->last_beat = clock_now();
        pulse->due = pulse->last_beat + beat_seconds(root);
        pthread_mutex_unlock(&pulse->lock);
        store_put_bytes(root->store, key.text, filler, ++beats % BEAT_SIZES,
                        &(struct call){.cancel = &pulse->closing, .error = &error});
        pthread_mutex_lock(&pulse->lock);
    }
    pthread_mutex_unlock(&pulse->lock);
}

struct pulse *pulse_new(s3ckpt_root *root)
{
    struct pulse *pulse = malloc(sizeof *pulse);
    if (!pulse)
        return NULL;
    *pulse = (struct pulse){.root = root,
                            .task.run = beat,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
    pulse->thread = workers_new("s3ckpt-pulse", 1, false);
    if (!pulse->thread) {
        free(pulse);
        return NULL;
    }
    workers_submit(pulse->thread, &pulse->task);
    return pulse;
}

void pulse_free(struct pulse *pulse)
{
    if (!pulse)
        return;
    pthread_mutex_lock(&pulse->lock);
    cancel_request(&pulse->closing);
    pthread_cond_signal(&pulse->changed);
    pthread_mutex_unlock(&pulse->lock);
    workers_free(pulse->thread);
    pthread_cond_destroy(&pulse->changed);
    pthread_mutex_destroy(&pulse->lock);
    free(pulse);
}

static void nest(struct pulse *pulse, int change)
{
    if (!pulse)
        return;
    pthread_mutex_lock(&pulse->lock);
    if (!pulse->depth)
        pulse->due = clock_now() + beat_seconds(pulse->root) / 2;
    pulse->depth += change;
    pthread_cond_signal(&pulse->changed);
    pthread_mutex_unlock(&pulse->lock);
}

void pulse_start(struct pulse *pulse)
{
    nest(pulse, 1);
}

void pulse_stop(struct pulse *pulse)
{
    nest(pulse, -1);
}

s3ckpt_status vigil_begin(struct vigil *vigil, s3ckpt_root *root, int first, int count, s3ckpt_error *error)
{
    double now = clock_now();
    *vigil = (struct vigil){root, first, count, calloc((size_t)count, sizeof *vigil->ranks),
                            now + beat_seconds(root)};
    if (!vigil->ranks)
        return fail_memory(error);
    for (int i = 0; i < count; i++)
        vigil->ranks[i].last_sign = now;
    return S3CKPT_OK;
}

void vigil_end(struct vigil *vigil)
{
    free(vigil->ranks);
    vigil->ranks = NULL;
}

static s3ckpt_status see_beat(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct vigil *vigil = user;
    long rank = strtol(strrchr(item->key, '/') + 1, NULL, 10);
    (void)error;
    if (rank < vigil->first || rank - vigil->first >= vigil->count)
        return S3CKPT_OK;
    struct vigil_rank *watched = &vigil->ranks[rank - vigil->first];
    uint64_t fingerprint = hash_mix((uint64_t)item->modified_ms) + item->size + 1;
    if (fingerprint != watched->fingerprint)
        watched->last_sign = clock_now();
    watched->fingerprint = fingerprint;
    return S3CKPT_OK;
}

s3ckpt_status vigil_check(struct vigil *vigil, const struct call *call)
{
    s3ckpt_root *root = vigil->root;
    double now = clock_now();
    if (now < vigil->next_look)
        return S3CKPT_OK;
    struct key prefix =
        vigil->count == 1 ? note_key(root, "alive/%07d", vigil->first) : note_key(root, "alive/");
    TRY(root->store->ops->list(root->store, prefix.text, true, see_beat, vigil, call));
    vigil->next_look = clock_now() + beat_seconds(root);

    /* The others wait longer than the coordinator, so that they hear from it which rank is missing. */
    double patience = root->options.timeout_seconds * (root_coordinates(root) ? 1 : 1.5);
    int silent = 0;
    for (int i = 0; i < vigil->count; i++) {
        if (vigil->ranks[i].arrived || now - vigil->ranks[i].last_sign < patience)
            continue;
        if (++silent > 1) {
            if (silent <= RANKS_NAMED)
                error_append(call->error, ", %d", vigil->first + i);
            continue;
        }
        error_set(call->error, S3CKPT_TIMEOUT, "no sign of life for %g s from rank %d", patience,
                  vigil->first + i);
        if (call->error)
            call->error->rank = vigil->first + i;
    }
    if (!silent)
        return S3CKPT_OK;
    if (silent > RANKS_NAMED)
        error_append(call->error, " and %d more", silent - RANKS_NAMED);
    error_append(call->error,
                 "; check that every rank is running and makes the same calls, or raise the timeout");
    return S3CKPT_TIMEOUT;
}
