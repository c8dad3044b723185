#include "format/policy.h"

#include <math.h>
#include <string.h>

#include "base/buffer.h"
#include "format/limits.h"

/* JSON has no infinity, and this many seconds outlast any store. */
#define FOR_EVER 1e15

s3ckpt_status policy_check(const s3ckpt_policy *policy, s3ckpt_error *error)
{
    if (policy->keep < 1)
        return fail(error, S3CKPT_INVALID,
                    "keep must be at least 1, since pruning never deletes the last checkpoint; "
                    "`s3ckpt rm` does");
    if (policy->keep_every < 0 || policy->keep_best < 0 || !(policy->keep_within >= 0))
        return fail(error, S3CKPT_INVALID,
                    "keep_every, keep_within and keep_best must be positive, or 0 to leave that rule out");
    const char *metric = policy->metric ? policy->metric : "";
    if (policy->keep_best && (!*metric || strlen(metric) > LIMIT_METADATA || !text_is_utf8(metric)))
        return fail(error, S3CKPT_INVALID,
                    "keep_best needs a metric: the name of a number in the checkpoints' metadata");
    if (isnan(policy->grace_seconds))
        return fail(error, S3CKPT_INVALID, "the grace period is not a number; give it in seconds");
    return S3CKPT_OK;
}

json_t *policy_to_json(const s3ckpt_policy *policy)
{
    // clang-format off
    return json_pack("{sI sI sf sI ss sb sf}",
        "keep", (json_int_t)policy->keep,
        "keep_every", (json_int_t)policy->keep_every,
        "keep_within", fmin(policy->keep_within, FOR_EVER),
        "keep_best", (json_int_t)policy->keep_best,
        "metric", policy->keep_best ? policy->metric : "",
        "maximize", policy->maximize,
        "grace_seconds", fmax(fmin(policy->grace_seconds, FOR_EVER), -1));
    // clang-format on
}

s3ckpt_status policy_from_json(json_t *record, s3ckpt_policy **policy, s3ckpt_error *error)
{
    enum { FIELDS = 7 };
    s3ckpt_policy read = S3CKPT_POLICY();
    json_int_t keep, every, best;
    int maximize;
    *policy = NULL;
    if (json_object_size(record) != FIELDS ||
        json_unpack(record, "{sI sI sF sI ss sb sF}", "keep", &keep, "keep_every", &every, "keep_within",
                    &read.keep_within, "keep_best", &best, "metric", &read.metric, "maximize", &maximize,
                    "grace_seconds", &read.grace_seconds) != 0)
        return S3CKPT_OK;
    read.keep = keep;
    read.keep_every = every;
    read.keep_best = best;
    read.maximize = maximize;
    if (policy_check(&read, NULL))
        return S3CKPT_OK;
    size_t metric_size = strlen(read.metric) + 1;
    *policy = malloc(sizeof read + metric_size);
    if (!*policy)
        return fail_memory(error);
    read.metric = best ? memcpy(*policy + 1, read.metric, metric_size) : NULL;
    **policy = read;
    return S3CKPT_OK;
}
