#include "s3/throttle.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/size.h"

static const double CUT = 0.7;
/*
 * The requests in flight may be blocked by one that waits for its turn, so one is admitted this often anyway.
 */
static const double ENTRY_SECONDS = 5;
static const double BURST_SECONDS = 0.05;

s3ckpt_status throttle_enter(struct throttle *throttle, unsigned *round, const struct call *call)
{
    LOCKED(&throttle->lock);
    while (throttle->limit > 0 && throttle->in_flight + 1 > throttle->limit &&
           clock_now() < throttle->last_entry + ENTRY_SECONDS)
        TRY(cancel_wait(call->cancel, &throttle->vacancy, &throttle->lock, call->error));
    throttle->in_flight++;
    throttle->last_entry = clock_now();
    *round = throttle->round;
    return S3CKPT_OK;
}

void throttle_leave(struct throttle *throttle, unsigned round, enum pressure pressure)
{
    LOCKED(&throttle->lock);
    double busy = throttle->in_flight--;
    if (pressure == PRESSURE_REFUSED && round == throttle->round) {
        double from = throttle->limit > 0 ? MIN(throttle->limit, busy) : busy;
        throttle->limit = MAX(1, from * CUT);
        throttle->round++;
    } else if (pressure == PRESSURE_ACCEPTED && throttle->limit > 0) {
        throttle->limit += 1 / throttle->limit;
    }
    pthread_cond_broadcast(&throttle->vacancy);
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
    if (call->traffic && wait > 0)
        call->traffic->capped_micros += (uint64_t)(wait * 1e6);
    return cancel_sleep(call->cancel, wait, call->error);
}

/* A small write reserves the next free turn. Bulk data takes a turn only when it is due, and so yields. */
s3ckpt_status throttle_write(struct throttle *throttle, bool bulk, const struct call *call)
{
    bool taken = throttle->write_interval <= 0;
    while (!taken) {
        pthread_mutex_lock(&throttle->lock);
        double now = clock_now();
        /* Ranks begin a save together, so the first write after a pause waits for a random time. */
        bool paused = now > throttle->next_write + throttle->write_interval;
        double turn =
            paused ? now + random_unit() * throttle->write_interval : MAX(throttle->next_write, now);
        taken = !bulk || throttle->next_write <= now;
        if (taken)
            throttle->next_write = turn + throttle->write_interval;
        pthread_mutex_unlock(&throttle->lock);
        TRY(cancel_sleep(call->cancel, turn - now, call->error));
    }
    return S3CKPT_OK;
}
