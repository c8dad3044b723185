/* The model's promises about timelines: of two launches that rewind the later wins, and the other is told. */
#ifndef EXPLORER_ERAS_H
#define EXPLORER_ERAS_H

#include "test/explorer/model.h"

void eras_reset(void);

/* The coordinator makes these calls for its launch. */

/* An era that begins now with a rewind. It becomes the launch's when it is put in the lineage. */
struct era *eras_rewind(void);
/* After a restore that succeeded. `rewind` is NULL unless it rewound or fell back. */
void eras_restored(struct lineage *lineage, struct era *rewind, const struct reading *reading,
                   const struct save *restored);
void eras_save_begins(struct lineage *lineage, struct attempt *attempt, bool rewinds);
/* After a save that succeeded. */
void eras_saved(struct lineage *lineage, const struct attempt *attempt, bool warned);

/* When a save's manifest first lands. */
void eras_check_commit(const struct save *save);

#endif
