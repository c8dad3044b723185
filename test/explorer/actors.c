#include "test/explorer/actors.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "test/explorer/dice.h"
#include "test/explorer/history.h"

static int process_count;

void actors_reset(void)
{
    process_count = 0;
}

struct process *actor_process(const char *kind)
{
    struct process *process = NEW(struct process);
    text_print(process->name, sizeof process->name, "%s%d", kind, ++process_count);
    if (history.conditions.wrong_clocks)
        process->clock_error = DICE_PICK(double, 0, 0.4, -0.4, 40, -40, 2 * 86400, -2 * 86400);
    return process;
}

static bool interrupted(void *user)
{
    const struct process *process = user;
    return process->interrupted || process->dead;
}

s3ckpt_root *actor_open(s3ckpt_options options)
{
    s3ckpt_root *root;
    options.user = fiber_process();
    options.interrupted = interrupted;
    options.connections = 1 + dice_below(4);
    options.threads = 1;
    options.memory_budget = 16 * MIB;
    options.part_size = 5 * MIB;
    options.compression = S3CKPT_COMPRESS_OFF;
    if (fiber_process()->clock_error != 0)
        story("has a clock that is %+g s out", fiber_process()->clock_error);
    if (s3ckpt_open(&root, "s3://bucket/run", &options, NULL) != S3CKPT_OK)
        abort();
    return root;
}

s3ckpt_policy actor_draw_policy(void)
{
    s3ckpt_policy policy = S3CKPT_POLICY(.metric = "loss");
    policy.keep = DICE_PICK(int, 1, 1, 2, 3);
    policy.keep_every = DICE_PICK(int, 0, 0, 4 * STEP_STRIDE);
    policy.keep_best = dice_chance(0.1);
    policy.keep_within = dice_chance(0.1) ? 20 : 0;
    policy.grace_seconds = DICE_PICK(double, 0, 0, -1, history.conditions.pace);
    return policy;
}

void actor_tell_policy(const char *verb, const s3ckpt_policy *policy)
{
    story("%s with keep %" PRId64 ", every %" PRId64 ", best %" PRId64 ", within %g, grace %g", verb,
          policy->keep, policy->keep_every, policy->keep_best, policy->keep_within, policy->grace_seconds);
}

int64_t actor_draw_step(void)
{
    int64_t step = STEP_STRIDE * (1 + dice_below(6));
    int seen = 0;
    for (size_t i = dice_chance(0.9) ? 0 : ledger.saves.count; i < ledger.saves.count; i++) {
        const struct save *save = ledger.saves.items[i];
        if (save->is_head && save->place.timeline && dice_below(++seen) == 0)
            step = save->place.step;
    }
    return step;
}

bool actor_pause(void)
{
    if (!interrupted(fiber_process()))
        fiber_sleep(history.conditions.pace * dice_scale(0.2, 3));
    return !interrupted(fiber_process());
}
