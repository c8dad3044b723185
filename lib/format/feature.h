/*
 * The features that a manifest's `requires` can name. A checkpoint lists those that it uses, so that a reader
 * which lacks one asks for an upgrade instead of misreading it.
 */
#ifndef FORMAT_FEATURE_H
#define FORMAT_FEATURE_H

#include "base/error.h"

/* The names are stored, and these numbers are not. A set of features is an unsigned of FEATURE_BITs. */
enum feature { FEATURE_PYTHON_TREES, FEATURE_DIFFERING_COPIES, FEATURE_COUNT };
#define FEATURE_BIT(feature) (1U << (feature))

const char *feature_name(enum feature feature);
/* Adds the named feature to the set. S3CKPT_TOO_NEW if this build does not know it. */
s3ckpt_status features_add(unsigned *features, const char *name, s3ckpt_error *error);

#endif
