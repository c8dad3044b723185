/* What belongs to no save: the notes of runs that have gone quiet, half-written pins, marks and notes, and
 * empty folders. */
#ifndef RETAIN_LITTER_H
#define RETAIN_LITTER_H

#include "retain/inventory.h"
#include "retain/plan.h"

s3ckpt_status litter_sweep(struct store *store, const upload_list *strays, const struct rules *rules,
                           const struct call *call);
/* The same without the notes. */
s3ckpt_status litter_sweep_strays(struct store *store, const upload_list *strays, const struct rules *rules,
                                  const struct call *call);

#endif
