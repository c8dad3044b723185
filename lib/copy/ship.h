/* Shipping puts a cargo's objects into the destination, a part at a time. It knows nothing of their format.
 */
#ifndef COPY_SHIP_H
#define COPY_SHIP_H

#include "copy/cargo.h"
#include "series/folder.h"

struct passage {
    struct store *from, *to;
    struct engine *engine; /* This is the destination's. */
    const s3ckpt_copy_options *options;
    s3ckpt_copied *copied; /* Shipping adds to its counts of bytes. */
};

/* Sends the objects that the folder lacks, and those that are suspect. */
s3ckpt_status ship(const struct passage *passage, const outgoing_list *objects, const struct folder *folder,
                   const struct call *call);

#endif
