/* Those who use the root during a history. They know the library only through its public header. */
#ifndef EXPLORER_ACTORS_H
#define EXPLORER_ACTORS_H

#include "test/explorer/model.h"
#include "test/explorer/scheduler.h"

enum { STEP_STRIDE = 50, MOST_RANKS = 3, MOST_MOVES = 12 };
#define NAMED_CHECKPOINT "final"

/* ---- What all actors share (actors.c) ---- */

void actors_reset(void);
/* A process called by its kind and a number, with a clock that the conditions may make wrong. */
struct process *actor_process(const char *kind);
/* Opens the root for the running process, which SIGTERM or its death then interrupts. */
s3ckpt_root *actor_open(s3ckpt_options options);
s3ckpt_policy actor_draw_policy(void);
void actor_tell_policy(const char *verb, const s3ckpt_policy *policy);
/* Mostly the step of a checkpoint that is there now. */
int64_t actor_draw_step(void);
/* Waits for about the history's pace. False if the process should now end. */
bool actor_pause(void);

/* ---- Launches (launch.c) ---- */

/* One call that every rank of a launch makes. */
struct move {
    enum { MOVE_RESUME, MOVE_RESTORE, MOVE_SIDE_LOAD, MOVE_SAVE } kind;
    bool rewind, fallback;
    s3ckpt_save_options options; /* of a save */

    /* The first rank to come here decides these. */
    bool decided;
    int64_t step;
    struct attempt *attempt;
};

struct script {
    int ranks;
    s3ckpt_policy policy; /* `keep` is 0 for none */
    bool large;           /* its data is uploaded in parts */
    bool incremental;
    bool avoids_pins; /* it passes over pinned steps, which cannot be saved over */
    int move_count;
    struct move moves[MOST_MOVES];
};

struct script *script_of_trainer(void);
struct script *script_of_reader(void);
/* Starts the ranks, and returns when all have ended. */
void launch_run(const char *kind, struct script *script);

/* ---- The others, each of which is a fiber's function (upkeep.c) ---- */

void *run_pruner(void *unused);
/* A pruner with no grace period, so that it sweeps saves in flight. */
void *run_sweeper(void *unused);
void *run_pinner(void *unused);
void *run_remover(void *unused);
/* Damages objects, fills the store, or denies deletes. */
void *run_mishap(void *unused);
/* One prune by the running process. */
s3ckpt_status prune_once(s3ckpt_root *root, s3ckpt_policy policy);

/* ---- A whole history (director.c) ---- */

/* Leaves the verdict in `history`. False if the history hung, after which no other can be run. */
bool direct_history(void);

#endif
