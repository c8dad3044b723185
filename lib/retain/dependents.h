/*
 * An incremental checkpoint depends on earlier saves, its bases, which must stay as long as it does. These
 * functions work that out from summaries, and make no request.
 */
#ifndef RETAIN_DEPENDENTS_H
#define RETAIN_DEPENDENTS_H

#include "retain/plan.h"
#include "series/needs.h"

/* A register finds the saves of an inventory by their ids. It is empty when zeroed. */
struct save_register {
    ARRAY(struct registered_save) saves;
};

/* Free the register whatever happens. */
s3ckpt_status register_make(struct save_register *known, const summary_list *folders, s3ckpt_error *error);
void register_free(struct save_register *known);
/* Returns how a need stood when the register was made, so the summaries may have changed since. */
struct standing register_standing(const struct save_register *known, const struct need *need);
/* True if the save had a manifest, and an attempt has been made to read that. */
bool register_has_examined(const struct save_register *known, const char *name, const char *save);

/* Tells each save of a checkpoint that needs it, if there is one. */
s3ckpt_status dependents_name(summary_list *folders, s3ckpt_error *error);
/* Finds the summary's holds whose holders are no longer in flight, by what `folders` shows of those. */
void dependents_judge_holds(struct folder_summary *summary, const summary_list *folders,
                            const struct rules *rules, const char *own_latest);

/* True if a save that may be a base is dropped. Then every manifest in the root matters. */
bool dependents_matter(const struct folder_summary *summary);

/*
 * Takes back the verdict of each dropped save that is held, or is needed by one that stays, until nothing
 * changes. `later` is NULL, or is a later inventory of the root, whose further checkpoints all stay.
 */
s3ckpt_status dependents_protect(summary_list *folders, const summary_list *later, s3ckpt_error *error);

#endif
