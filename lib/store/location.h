/* Catches a mistyped root or destination before it can name some other place. Pure. */
#ifndef STORE_LOCATION_H
#define STORE_LOCATION_H

#include "base/error.h"

/*
 * Succeeds for what is clearly an s3:// URL or a path. A path that starts with "./" is never taken for a URL,
 * and a final slash protects a name that really ends in a space.
 */
s3ckpt_status location_check(const char *location, s3ckpt_error *error);

#endif
