/*
 * The promises of docs/architecture.md and docs/retention.md, as checks. The model sees every change to the
 * bucket and the result of every call, and nothing of how the library works. It calls history_fail.
 */
#ifndef EXPLORER_MODEL_H
#define EXPLORER_MODEL_H

#include "test/explorer/ledger.h"

/* The stretch of a launch's work that follows one restore or rewind. */
struct era {
    bool rewinds;
    double began;
    double settled; /* when the restore returned or the first manifest landed; FOREVER until then */
    bool smooth;    /* the rewind met no fault and no delay */
    const struct process *process;
    int faults_before;
};

/* What a launch has done that bears on where its next save belongs. */
struct lineage {
    struct era *era; /* NULL until it restores or rewinds */
    int64_t least_timeline;
};

/* One call of s3ckpt_save, by all ranks. The manifest's metadata and the tensor's values give its number. */
struct attempt {
    int number, loss;
    char name[32];
    int64_t step;
    bool replaces;
    int thaws, drifts; /* how often the state's frozen and drifting tensors have changed */
    double began;
    struct lineage lineage; /* as it was then */
    struct save *save;      /* once its manifest has landed */
    bool succeeded, failed; /* as some rank was told */
};

/* One rank's call of s3ckpt_restore. */
struct reading {
    int64_t step;
    double began;
    struct place least_top; /* the lowest that the latest checkpoint has been during the call */
    bool saw_damage;        /* some checkpoint was not whole during the call */
    bool ended;
};

/* One call of s3ckpt_pin. */
struct pinning {
    const struct save *head;
    double began;
};

void model_reset(void);

/* ---- From the bucket ---- */

void model_stored(struct object *object, bool differs, const struct sender *sender);
/* An object that was deleted is about to be stored again. */
void model_revived(const struct object *object);
void model_deleted(struct object *object, const struct sender *sender);
void model_damaged(struct object *object);

/* ---- From the actors ---- */

struct attempt *model_save_begins(const char *name, int64_t step, bool replaces);
/* NULL if there is no attempt with this number. */
struct attempt *model_attempt(int64_t number);
void model_save_ended(struct attempt *attempt, s3ckpt_status status, const s3ckpt_report *report);

struct reading *model_restore_begins(int64_t step);
/* After a success, `found` is the attempt whose values filled the memory, or NULL if there is no such one. */
void model_restore_ended(struct reading *reading, s3ckpt_status status, int64_t step,
                         const struct attempt *found, bool fell_back);
/* A restore read this save's data and found it damaged. */
void model_damage_found(const struct attempt *attempt);

struct pinning model_pin_begins(const char *name);
void model_pin_succeeded(struct pinning pinning, const char *name);

#endif
