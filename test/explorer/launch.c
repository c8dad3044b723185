/* A launch: one to three ranks, each a process, that make the calls of one script. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "test/explorer/actors.h"
#include "test/explorer/dice.h"
#include "test/explorer/eras.h"
#include "test/explorer/history.h"

/* Any number of ranks divides the tensor. Element i of save n holds n * ELEMENTS + i. */
enum { ELEMENTS = 6 };
/* Two more tensors seldom change. A drift changes one float for each element. */
enum { FLOATS = 128 };

/* ---- Scripts ---- */

static struct move *add_move(struct script *script, int kind)
{
    struct move *move = &script->moves[script->move_count++];
    *move = (struct move){.kind = kind, .options = S3CKPT_SAVE_OPTIONS()};
    return move;
}

static void add_restore(struct script *script, double rewinding)
{
    bool rewind = dice_chance(rewinding);
    struct move *move = add_move(script, rewind || dice_chance(0.1) ? MOVE_RESTORE : MOVE_RESUME);
    move->rewind = rewind;
    move->fallback = dice_chance(0.6);
}

static struct move *add_save(struct script *script)
{
    struct move *move = add_move(script, MOVE_SAVE);
    s3ckpt_save_options *options = &move->options;
    options->name = dice_chance(0.04) ? NAMED_CHECKPOINT : NULL;
    options->if_exists =
        DICE_PICK(s3ckpt_if_exists, S3CKPT_REFUSE, S3CKPT_REFUSE, S3CKPT_SKIP, S3CKPT_REPLACE);
    options->blocking = dice_chance(0.4);
    options->urgent = dice_chance(0.05);
    options->deadline_seconds = dice_chance(0.1) ? dice_scale(0.05, 20) : 0;
    return move;
}

struct script *script_of_trainer(void)
{
    struct script *script = NEW(struct script);
    double rewinding = history.conditions.rewinding;
    script->ranks = DICE_PICK(int, 1, 1, 1, 1, 2, 2, 3);
    script->large = dice_chance(0.005);
    script->incremental = dice_chance(history.conditions.incremental);
    if (dice_chance(0.7))
        script->policy = actor_draw_policy();
    if (dice_chance(0.85))
        add_restore(script, rewinding);
    else
        add_save(script)->rewind = dice_chance(rewinding);
    for (int count = 2 + dice_below(7); script->move_count < count;) {
        if (dice_chance(0.1))
            add_move(script, MOVE_SIDE_LOAD);
        else if (dice_chance(0.04))
            add_restore(script, rewinding);
        else
            add_save(script)->rewind = dice_chance(rewinding / 10);
    }
    return script;
}

struct script *script_of_reader(void)
{
    struct script *script = NEW(struct script);
    script->ranks = 1;
    for (int count = 1 + dice_below(8); script->move_count < count;)
        add_move(script, dice_chance(0.85) ? MOVE_RESUME : MOVE_SIDE_LOAD)->fallback = dice_chance(0.3);
    return script;
}

/* ---- Ranks ---- */

struct launch {
    struct script *script;
    char run_id[S3CKPT_RUN_ID_SIZE];
    double timeout_seconds;
    int longest_chain;
    struct lineage lineage;
    struct process *processes[MOST_RANKS];
};

struct contents {
    int64_t values[ELEMENTS], frozen[ELEMENTS];
    float drifting[ELEMENTS][FLOATS];
};

struct rank {
    struct launch *launch;
    int number;
    s3ckpt_root *root;
    int64_t step;
    struct contents contents;
    const struct attempt *parent; /* Its next save trains on from this one. */
    int first, count;             /* its share of the elements */
    s3ckpt_job *jobs[MOST_MOVES]; /* by move, until the model has been told how they ended */

    /* The saves whose data the restore in progress has begun to read. */
    const struct attempt *first_tried, *last_tried;
};

static void add_share(struct rank *rank, s3ckpt_state *state)
{
    s3ckpt_tensor share = S3CKPT_TENSOR(.data = rank->contents.values, .dtype = S3CKPT_I64, .ndim = 1,
                                        .shape = {ELEMENTS, FLOATS}, .offset = S3CKPT_DIMS(rank->first, 0),
                                        .extent = S3CKPT_DIMS(rank->count, FLOATS));
    s3ckpt_add_tensor(state, "w", &share);
    if (!(history.conditions.incremental > 0))
        return;
    share.data = rank->contents.frozen;
    s3ckpt_add_tensor(state, "frozen", &share);
    share.data = rank->contents.drifting;
    share.dtype = S3CKPT_F32;
    share.ndim = 2;
    s3ckpt_add_tensor(state, "drifting", &share);
}

static void fill_contents(const struct rank *rank, const struct attempt *attempt, struct contents *contents)
{
    memset(contents, 0, sizeof *contents);
    for (int i = 0; i < rank->count; i++) {
        int element = rank->first + i;
        contents->values[i] = attempt->number * ELEMENTS + element;
        if (!(history.conditions.incremental > 0))
            continue;
        contents->frozen[i] = -1 - attempt->thaws * ELEMENTS - element;
        for (int j = 0; j < FLOATS; j++)
            contents->drifting[i][j] = (float)(1 + element * FLOATS + j + (j < attempt->drifts));
    }
}

static int count_faults(const struct launch *launch)
{
    int faults = 0;
    for (int i = 0; i < launch->script->ranks; i++)
        faults +=
            launch->processes[i]->faults + launch->processes[i]->dead + launch->processes[i]->interrupted;
    return faults;
}

static void save_ended(struct rank *rank, struct attempt *attempt, s3ckpt_status status,
                       const s3ckpt_report *report, const s3ckpt_error *error)
{
    if (fiber_process()->dead)
        return;
    story_of_call(!status && report->skipped ? "skipped" : "saved", attempt->name, status, error);
    if (!status && report->warnings[0])
        story("is warned: %.*s", (int)strcspn(report->warnings, "\n"), report->warnings);
    model_save_ended(attempt, status, report);
    if (!status && !report->skipped && !rank->number)
        eras_saved(&rank->launch->lineage, attempt, report->warnings[0]);
}

static void collect_jobs(struct rank *rank)
{
    for (int i = 0; i < MOST_MOVES; i++) {
        s3ckpt_job *job = rank->jobs[i];
        s3ckpt_error error;
        if (!job || !s3ckpt_job_done(job))
            continue;
        s3ckpt_status status = s3ckpt_job_wait(job, 0, &error);
        save_ended(rank, rank->launch->script->moves[i].attempt, status, s3ckpt_job_report(job), &error);
        s3ckpt_job_free(job);
        rank->jobs[i] = NULL;
    }
}

static s3ckpt_status prepare(void *user, s3ckpt_checkpoint *checkpoint, s3ckpt_state *state,
                             s3ckpt_error *error)
{
    struct rank *rank = user;
    const char *metadata = s3ckpt_checkpoint_info(checkpoint)->metadata;
    (void)error;
    rank->last_tried = model_attempt(strtol(strchr(strstr(metadata, "\"attempt\""), ':') + 1, NULL, 10));
    if (!rank->first_tried)
        rank->first_tried = rank->last_tried;
    add_share(rank, state);
    return S3CKPT_OK;
}

static bool holds_values_of(const struct rank *rank, const struct attempt *attempt)
{
    struct contents expected;
    if (attempt)
        fill_contents(rank, attempt, &expected);
    return attempt && memcmp((const char *)&expected, (const char *)&rank->contents, sizeof expected) == 0;
}

/* Returns whether the rank can go on. */
static bool restore(struct rank *rank, struct move *move)
{
    struct launch *launch = rank->launch;
    if (!move->decided)
        move->step = move->kind == MOVE_RESUME ? S3CKPT_LATEST : actor_draw_step();
    move->decided = true;
    story("%s step %" PRId64 "%s%s", move->kind == MOVE_SIDE_LOAD ? "loads on the side" : "restores",
          move->step, move->rewind ? ", with rewind" : "", move->fallback ? ", with fallback" : "");
    s3ckpt_error error;
    int64_t step = -1;
    int faults = count_faults(launch);
    memset(&rank->contents, 0, sizeof rank->contents);
    rank->first_tried = rank->last_tried = NULL;
    struct era *era = eras_rewind();
    /* The coordinator chooses the checkpoint, and may do so before another rank has made the call. */
    struct reading *reading = model_restore_begins(move->step);
    if (rank->number) {
        reading->least_top = (struct place){0};
        reading->saw_damage = true;
    }
    s3ckpt_status status =
        s3ckpt_restore(rank->root, move->step, NULL, NULL,
                       &S3CKPT_RESTORE_OPTIONS(.rewind = move->rewind, .fallback = move->fallback,
                                               .prepare = prepare, .user = rank),
                       &step, &error);
    if (fiber_process()->dead)
        return false;
    /* The restore has waited for the earlier saves, which may have put the launch on a timeline. */
    collect_jobs(rank);

    const s3ckpt_report *report = status ? NULL : s3ckpt_restore_report(rank->root);
    bool fell_back = report && strstr(report->warnings, "falling back");
    const struct attempt *found = holds_values_of(rank, rank->last_tried) ? rank->last_tried : NULL;
    story_of_call(fell_back ? "fell back to" : "restored", report ? report->name : "nothing", status, &error);
    model_restore_ended(reading, status, step, found, fell_back);
    if (rank->first_tried && (status ? status == S3CKPT_DAMAGED : found != rank->first_tried) &&
        faults == count_faults(launch))
        model_damage_found(rank->first_tried);
    if (status || !found)
        return status == S3CKPT_NOT_FOUND || launch->script->ranks == 1;
    if (!rank->number)
        eras_restored(&launch->lineage, move->rewind || fell_back ? era : NULL, reading, found->save);
    if (move->kind != MOVE_SIDE_LOAD) {
        rank->step = step;
        rank->parent = found;
    }
    return true;
}

static void decide_save(const struct rank *rank, struct move *move)
{
    char name[32];
    int strides = DICE_PICK(int, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2);
    move->step = move->rewind ? actor_draw_step() : rank->step + strides * STEP_STRIDE;
    for (;; move->step += STEP_STRIDE) {
        text_print(name, sizeof name, "%" PRId64 "steps", move->step);
        if (!rank->launch->script->avoids_pins || !ledger_is_pinned(name))
            break;
    }
    move->attempt = model_save_begins(move->options.name ? move->options.name : name, move->step,
                                      move->options.if_exists == S3CKPT_REPLACE);
    move->attempt->thaws = (rank->parent ? rank->parent->thaws : 0) + dice_chance(0.15);
    move->attempt->drifts = (rank->parent ? rank->parent->drifts : 0) + dice_chance(0.5);
    move->decided = true;
}

static void save(struct rank *rank, struct move *move, s3ckpt_job **job)
{
    static char ballast[6 * MIB];
    struct launch *launch = rank->launch;
    if (!move->decided)
        decide_save(rank, move);
    struct attempt *attempt = move->attempt;
    if (!rank->number)
        eras_save_begins(&launch->lineage, attempt, move->rewind);
    rank->step = move->step;
    rank->parent = attempt;
    fill_contents(rank, attempt, &rank->contents);

    char metadata[64];
    s3ckpt_save_options options = move->options;
    text_print(metadata, sizeof metadata, "{\"attempt\": %d, \"loss\": %d}", attempt->number, attempt->loss);
    options.metadata = metadata;
    options.rewind = move->rewind;
    story("begins save %d of %s%s%s%s%s%s", attempt->number, attempt->name,
          launch->script->incremental ? ", incrementally" : "", options.rewind ? ", with rewind" : "",
          attempt->replaces ? ", replacing" : "", options.urgent ? ", urgent" : "",
          options.deadline_seconds > 0 ? ", with a deadline" : "");
    s3ckpt_state *state;
    s3ckpt_error error;
    if (s3ckpt_state_new(&state) != S3CKPT_OK)
        abort();
    add_share(rank, state);
    if (launch->script->large && !rank->number)
        s3ckpt_add_bytes(state, "ballast", ballast, sizeof ballast, 0);
    s3ckpt_status status = s3ckpt_save(rank->root, move->step, state, NULL, &options, job, &error);
    s3ckpt_state_free(state);
    if (!*job)
        save_ended(rank, attempt, status, NULL, &error);
}

static void *run_rank(void *argument)
{
    struct rank *rank = argument;
    struct launch *launch = rank->launch;
    struct script *script = launch->script;
    const s3ckpt_policy *policy = script->policy.keep ? &script->policy : NULL;
    fiber_process()->intent = (struct intent){ERRAND_PRUNE, script->policy, "", scheduler_now()};
    if (policy && !rank->number)
        actor_tell_policy("starts", policy);
    rank->root = actor_open(
        S3CKPT_OPTIONS(.rank = rank->number, .world_size = script->ranks, .policy = policy,
                       .run_id = launch->run_id, .timeout_seconds = launch->timeout_seconds,
                       .incremental = script->incremental, .longest_chain = launch->longest_chain));
    bool going = true;
    for (int i = 0; going && i < script->move_count; i++) {
        if (script->moves[i].kind == MOVE_SAVE)
            save(rank, &script->moves[i], &rank->jobs[i]);
        else
            going = restore(rank, &script->moves[i]);
        collect_jobs(rank);
        going = going && actor_pause();
        collect_jobs(rank);
    }
    s3ckpt_close(rank->root, NULL);
    collect_jobs(rank);
    return NULL;
}

static void *make_run_id(void *launch)
{
    s3ckpt_new_run_id(((struct launch *)launch)->run_id, NULL);
    return NULL;
}

void launch_run(const char *kind, struct script *script)
{
    struct launch launch = {.script = script, .timeout_seconds = DICE_PICK(double, 30, 600)};
    launch.longest_chain = DICE_PICK(int, 2, 3, 16);
    struct rank ranks[MOST_RANKS];
    struct fiber *fibers[MOST_RANKS];
    int count = script->ranks, share = ELEMENTS / count;
    for (int i = 0; i < count; i++) {
        launch.processes[i] = actor_process(kind);
        if (i)
            text_print(launch.processes[i]->name, sizeof launch.processes[i]->name, "%s.%d",
                       launch.processes[0]->name, i);
        ranks[i] = (struct rank){.launch = &launch, .number = i, .first = i * share, .count = share};
    }
    fiber_join(fiber_start(launch.processes[0], make_run_id, &launch));
    for (int i = 0; i < count; i++)
        fibers[i] = fiber_start(launch.processes[i], run_rank, &ranks[i]);
    for (int i = 0; i < count; i++)
        fiber_join(fibers[i]);
}
