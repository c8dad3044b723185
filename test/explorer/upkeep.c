/* The actors that do not train: pruners, `pin`, `rm`, and mishaps of the store. */
#include <inttypes.h>

#include "base/buffer.h"
#include "test/explorer/actors.h"
#include "test/explorer/dice.h"
#include "test/explorer/history.h"

s3ckpt_status prune_once(s3ckpt_root *root, s3ckpt_policy policy)
{
    s3ckpt_error error;
    fiber_process()->intent = (struct intent){ERRAND_PRUNE, policy, "", scheduler_now()};
    actor_tell_policy("prunes", &policy);
    s3ckpt_status status = s3ckpt_prune(root, &policy, false, NULL, &error);
    story_of_call("pruned", "the root", status, &error);
    return status;
}

static void prune_often(s3ckpt_policy policy, int most)
{
    s3ckpt_root *root = actor_open(S3CKPT_OPTIONS());
    for (int left = 1 + dice_below(most); left && actor_pause(); left--)
        prune_once(root, policy);
    s3ckpt_close(root, NULL);
}

void *run_pruner(void *unused)
{
    prune_often(actor_draw_policy(), bucket.denies_deletes ? 16 : 6);
    return unused;
}

void *run_sweeper(void *unused)
{
    s3ckpt_policy policy = actor_draw_policy();
    policy.grace_seconds = -1;
    prune_often(policy, 16);
    return unused;
}

static void draw_name(char name[32])
{
    if (dice_chance(0.05))
        text_print(name, 32, NAMED_CHECKPOINT);
    else
        text_print(name, 32, "%" PRId64 "steps", actor_draw_step());
}

void *run_pinner(void *unused)
{
    s3ckpt_root *root = actor_open(S3CKPT_OPTIONS());
    for (int left = 1 + dice_below(3); left && actor_pause(); left--) {
        char name[32];
        s3ckpt_error error;
        draw_name(name);
        story("pins %s", name);
        struct pinning pinning = model_pin_begins(name);
        s3ckpt_status status = s3ckpt_pin(root, 0, name, &error);
        story_of_call("pinned", name, status, &error);
        if (!status)
            model_pin_succeeded(pinning, name);
        if (dice_chance(0.4) && actor_pause())
            story_of_call("unpinned", name, s3ckpt_unpin(root, 0, name, &error), &error);
    }
    s3ckpt_close(root, NULL);
    return unused;
}

void *run_remover(void *unused)
{
    s3ckpt_root *root = actor_open(S3CKPT_OPTIONS());
    struct intent *intent = &fiber_process()->intent;
    for (int left = 1 + dice_below(3); left && actor_pause(); left--) {
        s3ckpt_error error;
        *intent = (struct intent){.errand = ERRAND_REMOVE, .since = scheduler_now()};
        draw_name(intent->name);
        story("removes %s", intent->name);
        story_of_call("removed", intent->name, s3ckpt_remove(root, 0, intent->name, &error), &error);
    }
    s3ckpt_close(root, NULL);
    return unused;
}

/* Mostly an object of the latest checkpoint, since that is the one that gets read. */
static void damage_an_object(void)
{
    struct place least = dice_chance(0.7) ? ledger_top() : (struct place){0};
    struct object *victim = NULL;
    int seen = 0;
    for (size_t i = 0; i < bucket.objects.count; i++) {
        struct object *object = bucket.objects.items[i];
        const struct save *save = object->save;
        if (object->present && !object->damage && save && save->is_head && !place_below(save->place, least) &&
            ledger_role(object->key) != ROLE_MARK && dice_below(++seen) == 0)
            victim = object;
    }
    if (victim)
        bucket_damage(victim);
}

void *run_mishap(void *unused)
{
    double seconds = history.conditions.pace * dice_scale(2, 50);
    switch (dice_below(4)) {
    case 0:
        bucket.capacity = bucket.used + 1 + (size_t)DICE_PICK(int, 0, 300, 3000);
        story("has room for only %zu more bytes", bucket.capacity - bucket.used);
        fiber_sleep(seconds);
        story("has room again");
        bucket.capacity = 0;
        break;
    case 1:
        story("denies deletes");
        bucket.denies_deletes = true;
        fiber_sleep(seconds);
        story("allows deletes again");
        bucket.denies_deletes = false;
        break;
    default:
        for (int left = 1 + dice_below(2); left && actor_pause(); left--)
            damage_an_object();
    }
    return unused;
}
