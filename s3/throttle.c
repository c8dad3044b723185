#include "s3/throttle.h"

#include "base/clock.h"
#include "base/size.h"

static const double CUT = 0.7;
/*
 * The requests in flight may be blocked by one that waits for its turn, so one is admitted this often anyway.
 */
static const double ENTRY_SECONDS = 5;
static const double BURST_SECONDS = 0.05;
static const double STRAGGLER_FLOOR_SECONDS = 3, STRAGGLER_FACTOR = 8, SILENCE_FADE = 0.99;
enum { SILENCES_NEEDED = 16 };

s3ckpt_status throttle_enter(struct throttle *throttle, unsigned *round, const struct call *call)
{
    s3ckpt_status status = S3CKPT_OK;
    pthread_mutex_lock(&throttle->lock);
    while (status == S3CKPT_OK && throttle->limit > 0 && throttle->in_flight + 1 > throttle->limit &&
           clock_now() < throttle->last_entry + ENTRY_SECONDS)
        status = cancel_wait(call->cancel, &throttle->vacancy, &throttle->lock, call->error);
    if (status == S3CKPT_OK) {
        throttle->in_flight++;
        throttle->last_entry = clock_now();
        *round = throttle->round;
    }
    pthread_mutex_unlock(&throttle->lock);
    return status;
}

void throttle_leave(struct throttle *throttle, unsigned round, enum pressure pressure)
{
    pthread_mutex_lock(&throttle->lock);
    double busy = throttle->in_flight--;
    if (pressure == PRESSURE_REFUSED && round == throttle->round) {
        double from = throttle->limit > 0 ? MIN(throttle->limit, busy) : busy;
        throttle->limit = MAX(1, from * CUT);
        throttle->round++;
    } else if (pressure == PRESSURE_ACCEPTED && throttle->limit > 0) {
        throttle->limit += 1 / throttle->limit;
    }
    pthread_cond_broadcast(&throttle->vacancy);
    pthread_mutex_unlock(&throttle->lock);
}

size_t throttle_portion(const struct throttle *throttle, size_t bytes)
{
    double portion = MAX(throttle->bytes_per_second / 100, 1024);
    return throttle->bytes_per_second > 0 && portion < (double)bytes ? (size_t)portion : bytes;
}

s3ckpt_status throttle_pace(struct throttle *throttle, size_t bytes, const struct call *call)
{
    if (throttle->bytes_per_second <= 0)
        return S3CKPT_OK;
    pthread_mutex_lock(&throttle->lock);
    double now = clock_now();
    throttle->paid_until =
        MAX(throttle->paid_until, now - BURST_SECONDS) + (double)bytes / throttle->bytes_per_second;
    double wait = throttle->paid_until - now;
    pthread_mutex_unlock(&throttle->lock);
    return cancel_sleep(call->cancel, wait, call->error);
}

void throttle_note_silence(struct throttle *throttle, double seconds)
{
    pthread_mutex_lock(&throttle->lock);
    throttle->typical_silence = MAX(throttle->typical_silence * SILENCE_FADE, seconds);
    throttle->silences += throttle->silences < SILENCES_NEEDED;
    pthread_mutex_unlock(&throttle->lock);
}

double throttle_straggler_seconds(struct throttle *throttle, double most)
{
    pthread_mutex_lock(&throttle->lock);
    double seconds = MAX(STRAGGLER_FLOOR_SECONDS, throttle->typical_silence * STRAGGLER_FACTOR);
    bool known = throttle->silences == SILENCES_NEEDED;
    pthread_mutex_unlock(&throttle->lock);
    return known ? MIN(seconds, most) : most;
}
