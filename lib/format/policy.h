/* These functions convert a retention policy to and from the JSON in which a manifest records it. */
#ifndef FORMAT_POLICY_H
#define FORMAT_POLICY_H

#include <jansson.h>

#include "base/error.h"

/* Checks a policy, which must be a full-size copy of the caller's. */
s3ckpt_status policy_check(const s3ckpt_policy *policy, s3ckpt_error *error);

/* The policy must have passed the check. The result is NULL if memory runs out. */
json_t *policy_to_json(const s3ckpt_policy *policy);
/*
 * Allocates *policy as one block with its metric. It stays NULL if the record has a rule that this build does
 * not know, or a value that it would refuse.
 */
s3ckpt_status policy_from_json(json_t *record, s3ckpt_policy **policy, s3ckpt_error *error);

#endif
