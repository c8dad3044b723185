#include "format/feature.h"

#include <string.h>

static const char *const names[FEATURE_COUNT] = {
    [FEATURE_PYTHON_TREES] = "python-trees",
    [FEATURE_DIFFERING_COPIES] = "differing-copies",
    [FEATURE_EXPONENT_CODEC] = "exponent-codec",
    [FEATURE_INCREMENTAL] = "incremental",
};

const char *feature_name(enum feature feature)
{
    return names[feature];
}

s3ckpt_status features_add(unsigned *features, const char *name, s3ckpt_error *error)
{
    for (enum feature feature = 0; feature < FEATURE_COUNT; feature++) {
        if (strcmp(name, names[feature]) == 0) {
            *features |= FEATURE_BIT(feature);
            return S3CKPT_OK;
        }
    }
    return fail(error, S3CKPT_TOO_NEW, "it requires the feature \"%.64s\"; upgrade s3ckpt", name);
}
