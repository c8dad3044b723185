/* An exporter carries out a plan, in a folder or in a store. */
#ifndef FILES_EXPORT_H
#define FILES_EXPORT_H

#include "files/plan.h"
#include "root_access.h"

struct exporter {
    struct export_plan plan;
    s3ckpt_root *root;
    const char *destination;
    struct call call;
    uint64_t memory_bytes; /* The export's own buffers stay within this. */
    struct log meter;      /* This log only serves the export's own progress callback. */
    uint64_t done;
};

/* Reports that so many more bytes are written. Any thread may call it. */
void export_advance(struct exporter *exporter, uint64_t bytes);
/* Fails with the message that this output's file already exists. */
s3ckpt_status export_exists(const struct exporter *exporter, const struct output *output,
                            s3ckpt_error *error);

/* True if repeating an export that failed in this way could succeed, so its work is worth keeping. */
bool export_may_resume(s3ckpt_status status);

s3ckpt_status export_to_folder(struct exporter *exporter);
s3ckpt_status export_to_store(struct exporter *exporter);

#endif
