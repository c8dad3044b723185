/*
 * Orphans belong to no save. They are the notes of launches that have gone quiet, half-written pins, marks
 * and notes, and empty folders.
 */
#ifndef RETAIN_ORPHANS_H
#define RETAIN_ORPHANS_H

#include "retain/inventory.h"
#include "retain/plan.h"

s3ckpt_status orphans_sweep_notes(struct store *store, const struct rules *rules, const struct call *call);
s3ckpt_status orphans_sweep_uploads(struct store *store, const upload_list *orphans,
                                    const struct rules *rules, const struct call *call);

#endif
