/* Several subcommands share these options. */
#include <fnmatch.h>
#include <string.h>

#include "command.h"

const struct option general_options[] = {
    {"template", "T", OPTION_TEXT, SETTING(name_template), "the series to use, such as 'llama-{step}steps'",
     0},
    {"json", NULL, OPTION_FLAG, SETTING(json), "print the result as JSON", 0},
    {"quiet", NULL, OPTION_FLAG, SETTING(quiet), "no progress and no confirmations", 'q'},
    {"verbose", NULL, OPTION_FLAG, SETTING(verbose), "print the library's log", 'v'},
    {"help", NULL, OPTION_FLAG, SETTING(help), "show help", 'h'},
    {0},
};

const struct option store_options[] = {
    {"endpoint-url", "URL", OPTION_TEXT, SETTING(s3.endpoint), "in place of AWS_ENDPOINT_URL", 0},
    {"region", "REGION", OPTION_TEXT, SETTING(s3.region), "in place of AWS_REGION", 0},
    {"profile", "PROFILE", OPTION_TEXT, SETTING(s3.profile), "in place of AWS_PROFILE", 0},
    {"ca-bundle", "FILE", OPTION_TEXT, SETTING(s3.ca_bundle), "in place of AWS_CA_BUNDLE", 0},
    {"no-sign-request", NULL, OPTION_FLAG, SETTING(s3.anonymous), "use no credentials", 0},
    {"request-payer", "requester", OPTION_CHOICE, SETTING(request_payer), "pay for a Requester Pays bucket",
     0},
    {"addressing", "auto|path|virtual", OPTION_CHOICE, SETTING(addressing), "where URLs put the bucket", 0},
    {"storage-class", "CLASS", OPTION_TEXT, SETTING(s3.storage_class), "of data, such as STANDARD_IA", 0},
    {"sse", "KIND", OPTION_TEXT, SETTING(s3.encryption), "server-side encryption: AES256 or aws:kms", 0},
    {"sse-kms-key-id", "KEY", OPTION_TEXT, SETTING(s3.kms_key_id), "the key for aws:kms", 0},
    {"limit-rate", "SIZE", OPTION_SIZE, SETTING(s3.max_bytes_per_second), "most bytes a second", 0},
    {"retry-for", "DURATION", OPTION_DURATION, SETTING(s3.retry_seconds), "how long a request is retried", 0},
    {"stall-timeout", "DURATION", OPTION_DURATION, SETTING(s3.stall_seconds), "resend a request this idle",
     0},
    {"connections", "N", OPTION_COUNT, SETTING(connections),
     "requests at once (default: by the measured rate)", 0},
    {"threads", "N", OPTION_COUNT, SETTING(threads), "for checksums and compression", 0},
    {"memory", "SIZE", OPTION_SIZE, SETTING(memory), "most memory for buffers", 0},
    {"part-size", "SIZE", OPTION_SIZE, SETTING(part_size), "of multipart uploads", 0},
    {0},
};

const struct option second_store_options[] = {
    {"to-endpoint-url", "URL", OPTION_TEXT, SETTING(second_s3.endpoint), "for the second location only", 0},
    {"to-region", "REGION", OPTION_TEXT, SETTING(second_s3.region), "likewise", 0},
    {"to-profile", "PROFILE", OPTION_TEXT, SETTING(second_s3.profile), "likewise", 0},
    {"to-ca-bundle", "FILE", OPTION_TEXT, SETTING(second_s3.ca_bundle), "likewise", 0},
    {"to-addressing", "auto|path|virtual", OPTION_CHOICE, SETTING(second_addressing), "likewise", 0},
    {0},
};

const struct option *const common_options[] = {general_options, store_options, NULL};

const struct option which_options[] = {
    {"step", "N", OPTION_STEP, SETTING(step), "the checkpoint of this step, or 'latest'", 0},
    {"name", "NAME", OPTION_TEXT, SETTING(name), "the checkpoint of this name, such as 'final'", 0},
    {0},
};

const struct option policy_options[] = {
    {"keep", "K", OPTION_COUNT, SETTING(policy.keep), "keep the K highest whole checkpoints", 0},
    {"keep-every", "STEPS", OPTION_COUNT, SETTING(policy.keep_every),
     "also steps that are a multiple of this", 0},
    {"keep-within", "DURATION", OPTION_DURATION, SETTING(policy.keep_within),
     "also those this recent, such as 7d", 0},
    {"keep-best", "N", OPTION_COUNT, SETTING(policy.keep_best), "also the N with the lowest --metric", 0},
    {"metric", "NAME", OPTION_TEXT, SETTING(policy.metric), "a number in the checkpoints' metadata", 0},
    {"maximize", NULL, OPTION_FLAG, SETTING(policy.maximize), "the highest --metric is the best", 0},
    {"grace", "DURATION", OPTION_DURATION, SETTING(grace), "sweep unfinished saves this idle (default 24h)",
     0},
    {0},
};

const struct option export_option_list[] = {
    {"select", "GLOB", OPTION_TEXTS, SETTING(select), "only these entries; may be repeated", 0},
    {"exclude", "GLOB", OPTION_TEXTS, SETTING(exclude), "not these entries; may be repeated", 0},
    {"strip-prefix", "PREFIX", OPTION_TEXT, SETTING(strip_prefix), "take this off the start of names", 0},
    {"dtype", "fp32|bf16|fp16", OPTION_DTYPE, SETTING(dtype), "convert floating-point tensors", 0},
    {"max-shard-size", "SIZE", OPTION_SIZE, SETTING(max_shard_size),
     "write shards of this size, and an index", 0},
    {"no-sync", NULL, OPTION_FLAG, SETTING(no_sync), "do not wait for the files to reach the disk", 0},
    {0},
};

s3ckpt_export_options export_options(const struct command_line *settings)
{
    return S3CKPT_EXPORT_OPTIONS(.select = settings->select.items, .select_count = settings->select.count,
                                 .exclude = settings->exclude.items, .exclude_count = settings->exclude.count,
                                 .strip_prefix = settings->strip_prefix,
                                 .dtype = (s3ckpt_dtype)settings->dtype,
                                 .max_shard_bytes = settings->max_shard_size, .no_sync = settings->no_sync);
}

bool glob_matches(const char *glob, const char *name)
{
    return fnmatch(glob, name, FNM_LEADING_DIR) == 0;
}

static bool matches(const struct texts *globs, const char *name)
{
    for (size_t i = 0; i < globs->count; i++)
        if (glob_matches(globs->items[i], name))
            return true;
    return false;
}

bool is_selected(const struct command_line *settings, const char *name)
{
    bool wanted = settings->select.count ? matches(&settings->select, name)
                                         : strncmp(name, S3CKPT_BOOKKEEPING, strlen(S3CKPT_BOOKKEEPING)) != 0;
    return wanted && !matches(&settings->exclude, name);
}
