/* Open multipart uploads belong to saves in flight, or were left by saves that died. */
#ifndef SERIES_UPLOADS_H
#define SERIES_UPLOADS_H

#include "series/series.h"

/*
 * Visits the open uploads under `prefix`, each with the time of its last activity. On S3 that takes a request
 * for each upload, and those run side by side.
 */
s3ckpt_status uploads_list(struct series *series, const char *prefix, store_visitor *visit, void *user,
                           const struct call *call);

#endif
