#include "test/explorer/network.h"

#include <string.h>

#include "base/random.h"
#include "test/explorer/dice.h"
#include "test/explorer/history.h"
#include "test/explorer/scheduler.h"

enum { WEAK_SPOT_FACTOR = 8 };
/* Longer than a mark's lifetime and the default grace period. */
#define LONGEST_FREEZE_SECONDS (30 * 3600.0)

static bool is_note(const char *key)
{
    return key[0] == '.';
}

/* Notes are polled so often that they would otherwise draw most of the faults. */
static bool strikes(double chance, const char *key)
{
    if (chance == 0)
        return false;
    double weight = strstr(key, history.conditions.weak_spot) ? WEAK_SPOT_FACTOR : is_note(key) ? 0.25 : 1;
    bool struck = dice_chance(chance * weight);
    fiber_process()->faults += struck;
    return struck;
}

static double stall_seconds(void)
{
    return dice_scale(history.conditions.pace / 2, history.conditions.longest_stall);
}

/* One way, to the store or back. */
static double travel_seconds(const char *what, const char *key)
{
    if (!strikes(history.conditions.stall / 2, key))
        return history.conditions.latency * (1 + dice_below(100)) / 200;
    double seconds = stall_seconds();
    story("%s \"%s\" stalls for %.3f s", what, key, seconds);
    return seconds;
}

static s3ckpt_status check_alive(const struct call *call)
{
    if (fiber_process()->dead)
        return fail(call->error, S3CKPT_IO_ERROR, "the process is dead");
    return cancel_check(call->cancel, call->error);
}

static s3ckpt_status wait_until(double end, const struct call *call)
{
    for (double began = scheduler_now(), now; (now = scheduler_now()) < end;) {
        TRY(check_alive(call));
        double pause = MAX(CANCEL_POLL_SECONDS, (now - began) / 2);
        fiber_wait(NULL, MIN(end, now + pause));
    }
    return fiber_process()->dead ? check_alive(call) : S3CKPT_OK;
}

/* Signals come between requests, since the store cannot tell any other moment from those. */
static void draw_signals(const char *key)
{
    struct process *process = fiber_process();
    const struct conditions *conditions = &history.conditions;
    if (strikes(conditions->freeze, key)) {
        double seconds = dice_chance(0.2) ? dice_scale(600, LONGEST_FREEZE_SECONDS) : stall_seconds();
        story("is frozen for %.3f s", seconds);
        process->frozen_until = scheduler_now() + seconds;
        fiber_sleep(0);
    }
    if (strikes(conditions->interrupt, key)) {
        story("gets SIGTERM");
        process->interrupted = true;
    }
    if (strikes(conditions->kill, key)) {
        story("is killed");
        process->dead = true;
    }
}

static s3ckpt_status depart(const char *verb, const char *key, const struct call *call)
{
    TRY(check_alive(call));
    draw_signals(key);
    TRY(check_alive(call));
    double now = scheduler_now();
    history.digest = hash_bytes(hash_bytes(history.digest, &now, sizeof now), key, strlen(key));
    history.requests++;
    history_tell(DETAIL_REQUESTS, "%s \"%s\"", verb, key);
    if (call->traffic)
        call->traffic->requests++;
    return S3CKPT_OK;
}

static s3ckpt_status fail_request(const char *verb, const char *key, const char *how, const struct call *call)
{
    story("%s \"%s\" %s", verb, key, how);
    return fail(call->error, S3CKPT_IO_ERROR, "the request failed");
}

/* A store denies requests when credentials lapse, or while a policy is being changed. */
static s3ckpt_status check_allowed(const char *verb, const char *key, const struct call *call)
{
    if (!strikes(history.conditions.denial, key))
        return S3CKPT_OK;
    story("%s \"%s\" is denied", verb, key);
    return fail(call->error, S3CKPT_DENIED, "the request is denied");
}

bool network_garbles(const char *key)
{
    bool garbled = strikes(history.conditions.garbling, key);
    if (garbled)
        story("the reply for \"%s\" is garbled", key);
    return garbled;
}

s3ckpt_status network_send_read(const char *verb, const char *key, const struct call *call)
{
    TRY(depart(verb, key, call));
    if (!is_note(key))
        fiber_made_progress();
    TRY(wait_until(scheduler_now() + travel_seconds(verb, key), call));
    return strikes(history.conditions.failure, key) ? fail_request(verb, key, "fails", call)
                                                    : check_allowed(verb, key, call);
}

s3ckpt_status network_await_reply(const char *key, const struct call *call)
{
    return wait_until(scheduler_now() + travel_seconds("the reply for", key), call);
}

/* A write on its way. A fiber of its own carries it, so that it lands whatever happens to the sender. */
struct delivery {
    write_effect *effect;
    void *request;
    struct sender sender;
    double lands_at;
    bool partly;
    s3ckpt_error *refusal; /* NULL once the sender has stopped waiting */
    s3ckpt_status status;
};

static void *carry(void *argument)
{
    struct delivery *delivery = argument;
    fiber_wait(NULL, delivery->lands_at);
    delivery->sender.late = !delivery->refusal;
    delivery->status =
        delivery->effect(delivery->request, &delivery->sender, delivery->partly, delivery->refusal);
    return NULL;
}

static struct delivery *dispatch(write_effect *effect, void *request, double seconds)
{
    static struct process store = {.name = "store"};
    struct process *process = fiber_process();
    struct delivery *delivery = NEW(struct delivery);
    *delivery = (struct delivery){.effect = effect,
                                  .request = request,
                                  .sender = {.process = process, .intent = process->intent},
                                  .lands_at = scheduler_now() + seconds};
    fiber_detach(fiber_start(&store, carry, delivery));
    return delivery;
}

s3ckpt_status network_write(const char *verb, const char *key, write_effect *effect, void *request,
                            const struct call *call)
{
    TRY(depart(verb, key, call));
    fiber_made_progress();
    bool fails = strikes(history.conditions.failure, key);
    if (fails && dice_chance(0.3)) {
        dispatch(effect, request, stall_seconds());
        return fail_request(verb, key, "fails, and will land late", call);
    }
    /* The client sends a request again when it hears nothing. The first may land before or after the second.
     */
    if (strikes(history.conditions.repeat, key)) {
        story("%s \"%s\" is sent twice", verb, key);
        dispatch(effect, request, dice_chance(0.3) ? 0 : stall_seconds());
        if (call->traffic)
            call->traffic->retries++;
        fiber_sleep(history.conditions.latency);
    }
    TRY(check_allowed(verb, key, call));
    s3ckpt_error refusal;
    struct delivery *delivery = dispatch(effect, request, travel_seconds(verb, key));
    delivery->partly = fails && dice_chance(0.5);
    delivery->refusal = &refusal;
    s3ckpt_status status = wait_until(delivery->lands_at + travel_seconds("the reply for", key), call);
    delivery->refusal = NULL;
    TRY(status);
    if (fails)
        return fail_request(verb, key, delivery->partly ? "fails" : "lands, but its reply is lost", call);
    if (!delivery->status)
        return S3CKPT_OK;
    fiber_process()->faults++;
    history_tell(is_note(key) ? DETAIL_REQUESTS : DETAIL_STORY, "%s \"%s\": %s", verb, key, refusal.message);
    return error_copy(call->error, &refusal);
}
