/* Open multipart uploads belong to saves in flight, or were left by saves that died. */
#ifndef SERIES_UPLOADS_H
#define SERIES_UPLOADS_H

#include "base/size.h"
#include "format/keys.h"
#include "series/series.h"

struct open_upload {
    char *key, *id;
    char save[SAVE_ID_SIZE];
    uint64_t size;
    int64_t modified_ms;
    bool gone; /* It ended after it was listed. */
};
typedef ARRAY(struct open_upload) upload_list;

s3ckpt_status uploads_add(upload_list *uploads, const struct store_item *item, const char *save,
                          s3ckpt_error *error);
void uploads_free(upload_list *uploads);

/*
 * Visits the open uploads under `prefix`, each with the time of its last activity. On S3 that takes a request
 * for each upload, and those run side by side.
 */
s3ckpt_status uploads_list(struct series *series, const char *prefix, store_visitor *visit, void *user,
                           const struct call *call);

#endif
