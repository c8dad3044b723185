/* What belongs to no save: the notes of runs that have gone quiet, and half-written pins, marks and notes. */
#ifndef RETAIN_LITTER_H
#define RETAIN_LITTER_H

#include "retain/inventory.h"
#include "retain/plan.h"

s3ckpt_status litter_sweep(struct store *store, const upload_list *strays, const struct rules *rules,
                           const struct call *call);

#endif
