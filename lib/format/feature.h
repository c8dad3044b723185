/*
 * A manifest's `requires` lists the features that its checkpoint uses, so that a reader which lacks one asks
 * for an upgrade instead of misreading it.
 */
#ifndef FORMAT_FEATURE_H
#define FORMAT_FEATURE_H

#include "base/error.h"

/* Only the names of features are stored. In memory, a set of features is a mask of FEATURE_BITs. */
enum feature {
    FEATURE_PYTHON_TREES,
    FEATURE_DIFFERING_COPIES,
    FEATURE_EXPONENT_CODEC,
    FEATURE_INCREMENTAL,
    FEATURE_COUNT
};
#define FEATURE_BIT(feature) (1U << (feature))

const char *feature_name(enum feature feature);
/* Adds the named feature to the set. Fails with S3CKPT_TOO_NEW if this build does not know it. */
s3ckpt_status features_add(unsigned *features, const char *name, s3ckpt_error *error);

#endif
