/* The course of one history: a calm start, then actors and trouble, then a calm end that must put all right.
 */
#include <string.h>

#include "test/explorer/actors.h"
#include "test/explorer/dice.h"
#include "test/explorer/history.h"

enum { MOST_ACTORS = 10 };
/* After this long, every late request has landed, and every mark and grace period has run out. */
#define AFTERMATH_SECONDS (3 * 86400.0)

static void *run_trainer(void *unused)
{
    launch_run("train", script_of_trainer());
    return unused;
}

static void *run_reader(void *unused)
{
    launch_run("read", script_of_reader());
    return unused;
}

/* One rank that resumes, falling back if need be, and then saves a few times. */
static struct script *run_steady_trainer(int saves, int64_t keep)
{
    struct script *script = NEW(struct script);
    *script = (struct script){
        .ranks = 1, .policy = S3CKPT_POLICY(.keep = keep), .avoids_pins = true, .move_count = 1 + saves};
    script->incremental = dice_chance(history.conditions.incremental);
    script->moves[0] = (struct move){.kind = MOVE_RESUME, .fallback = true};
    for (int i = 1; i <= saves; i++)
        script->moves[i] = (struct move){
            .kind = MOVE_SAVE, .options = S3CKPT_SAVE_OPTIONS(.blocking = true, .if_exists = S3CKPT_REPLACE)};
    launch_run("steady", script);
    return script;
}

/* Each letter is an actor. A history draws its actors from one cast, so that rare meetings become common. */
static const char *const casts[] = {"ttttrrppnxmm", "ttttrrppnxmm", "trr", "tts", "ttt", "tppnnx", "ttprmm"};

static struct fiber *start_actor(char letter)
{
    switch (letter) {
    case 't':
        return fiber_start(fiber_process(), run_trainer, NULL);
    case 'r':
        return fiber_start(fiber_process(), run_reader, NULL);
    case 'p':
        return fiber_start(actor_process("prune"), run_pruner, NULL);
    case 's':
        return fiber_start(actor_process("sweep"), run_sweeper, NULL);
    case 'n':
        return fiber_start(actor_process("pin"), run_pinner, NULL);
    case 'x':
        return fiber_start(actor_process("rm"), run_remover, NULL);
    default:
        return fiber_start(actor_process("mishap"), run_mishap, NULL);
    }
}

static void run_actors(void)
{
    const char *cast = casts[dice_below(COUNT_OF(casts))];
    struct fiber *fibers[MOST_ACTORS];
    int count = 3 + dice_below(MOST_ACTORS - 2);
    for (int i = 0; i < count; i++) {
        fibers[i] = start_actor(cast[i ? dice_below((int)strlen(cast)) : 0]);
        fiber_sleep(history.conditions.pace * dice_scale(0.05, 8));
    }
    for (int i = 0; i < count; i++)
        fiber_join(fibers[i]);
}

/* The checkpoints of the series that a prune with `keep` alone may delete. */
static int count_prunable(void)
{
    int count = 0;
    for (size_t i = 0; i < ledger.saves.count; i++) {
        const struct save *save = ledger.saves.items[i];
        count += save->stands && !save->rotten && save->place.timeline && !ledger_is_pinned(save->name) &&
                 !ledger_may_be_needed(save->name);
    }
    return count;
}

static void check_tidy(void)
{
    /* The highest checkpoint and the most recent commit may be two. */
    if (count_prunable() > 2)
        history_fail("a prune catches up", "%d checkpoints are left with keep 1", count_prunable());
    for (size_t i = 0; i < bucket.objects.count; i++) {
        const struct object *object = bucket.objects.items[i];
        const struct save *save = object->save;
        if (object->present && save && !ledger_is_pinned(save->name) &&
            (ledger_role(object->key) == ROLE_MARK ||
             ((!save->manifest || !save->manifest->present) && !ledger_may_be_needed(save->name))))
            history_fail("a prune catches up", "%s is left", object->key);
        if (object->present && ledger_role(object->key) == ROLE_HOLD)
            history_fail("a prune catches up", "%s is left", object->key);
    }
    for (size_t i = 0; i < bucket.uploads.count; i++) {
        const struct open_upload *upload = bucket.uploads.items[i];
        if (upload->open && !ledger_is_pinned(upload->key))
            history_fail("a prune catches up", "the upload of %s is left", upload->key);
    }
}

static void check_pruning(bool full)
{
    s3ckpt_root *root = actor_open(S3CKPT_OPTIONS());
    /* Deleting a save can uncover an earlier one of that name, which is then left to the next prune. */
    for (int round = 0; round < 2; round++)
        if (prune_once(root, S3CKPT_POLICY(.keep = 1)) != S3CKPT_OK)
            history_fail(full ? "a full store can be pruned" : "a prune catches up", "the prune failed");
    s3ckpt_close(root, NULL);
    check_tidy();
}

/* On a full store, the first saves may fail while room is made, and old checkpoints must be there to go. */
static void check_training(bool full)
{
    bool has_room = !full || count_prunable() >= 5;
    const struct move *moves = run_steady_trainer(3, 1)->moves;
    const struct attempt *second = moves[2].attempt, *last = moves[3].attempt;
    /* A save that builds on another frees no room, since the policy then keeps both. */
    bool chain_filled_it = full && second->succeeded && second->save->need_count;
    if (has_room && !last->succeeded && !chain_filled_it)
        history_fail(full ? "a full store can be pruned" : "training goes on",
                     "a steady trainer cannot save");
}

static void *direct(void *unused)
{
    const struct conditions drawn = history.conditions;
    const struct conditions calm = {.weak_spot = "none",
                                    .latency = drawn.latency,
                                    .pace = drawn.pace,
                                    .coarse_times = drawn.coarse_times,
                                    .silent_clock = drawn.silent_clock,
                                    .incremental = drawn.incremental};
    history.conditions = calm;
    run_steady_trainer(dice_below(6), 0);
    history.conditions = drawn;
    run_actors();

    fiber_sleep(AFTERMATH_SECONDS);
    history.conditions = calm;
    history.conditions.wrong_clocks = drawn.wrong_clocks && drawn.silent_clock;
    bool full = dice_chance(0.3);
    bucket.capacity = full ? MAX(bucket.used, 1) : 0;
    story("ends all trouble%s", full ? ", but the store is full" : "");
    if (dice_chance(0.5))
        check_training(full);
    else
        check_pruning(full);
    return unused;
}

bool direct_history(void)
{
    static struct process director = {.name = "director"};
    director.intent = (struct intent){0};
    actors_reset();
    bucket_reset();
    model_reset();
    if (scheduler_run(&director, direct))
        return true;
    history.broken = NULL;
    history_fail("no hang", "some threads never end");
    return false;
}
