/*
 * The differences of many chunks are small and lie side by side, so they are fetched ahead of the chunks, in
 * a few large requests, and applied from memory.
 */
#ifndef RESTORE_DIFFERENCES_H
#define RESTORE_DIFFERENCES_H

#include "restore/plan.h"

/* It is empty when zeroed. */
struct differences {
    ARRAY(struct difference_span) spans;
};

/* Returns the most memory that fetching this read's differences takes. */
uint64_t differences_size(const struct read *read);

/* Fetches the differences of these reads. Free them whatever happens. */
s3ckpt_status differences_fetch(struct differences *differences, s3ckpt_checkpoint *checkpoint,
                                const struct read *reads, size_t count, const struct call *call);
void differences_free(struct differences *differences);

/*
 * Applies the read's differences to `raw`, whose checksum is `crc32c`, and checks the result, even where
 * there are none. Unless `layer` is NULL, it checks after each difference, which is slower, and adds 1 to
 * *layer for each that it begins. So with S3CKPT_DAMAGED, that counts up to the layer at fault.
 */
s3ckpt_status differences_apply(const struct differences *differences, struct coder *coder,
                                const struct read *read, void *raw, uint32_t crc32c, size_t *layer);

#endif
