/* This sends the objects of a plan to the destination, a part at a time. It knows nothing of their format. */
#ifndef COPY_SEND_H
#define COPY_SEND_H

#include "copy/plan.h"
#include "series/folder.h"

struct copy_route {
    struct store *from, *to;
    struct engine *engine; /* This is the destination's. */
    const s3ckpt_copy_options *options;
    s3ckpt_copied *copied; /* Sending adds to its counts of bytes. */
};

/* Sends the objects that the folder lacks, and those that are suspect. */
s3ckpt_status send_objects(const struct copy_route *route, const outgoing_list *objects,
                           const struct folder *folder, const struct call *call);

#endif
