/* What the caller's options, the environment and the AWS files add up to, fixed when the client opens. */
#ifndef S3_SETTINGS_H
#define S3_SETTINGS_H

#include "s3/endpoint.h"
#include "s3/profile.h"

#define DEFAULT_STALL_SECONDS 20.0
/* Long enough for an outage of five minutes. */
#define DEFAULT_RETRY_SECONDS 400.0

/* Empty when zeroed. It owns every string. */
struct s3_settings {
    s3ckpt_s3_options options; /* with the times filled in, and empty strings as NULL */
    /* A copy, since worker threads must not read the real one while the trainer sets a variable. */
    char **environment;
    const char *config_path, *credentials_path;
    const char *profile;
    char region[REGION_SIZE];
    struct endpoint endpoint;
    s3ckpt_addressing addressing;
    bool no_crc_on_writes, no_crc_on_reads; /* checksums were asked for only "when_required" */
    const char *ca_bundle, *http_proxy, *https_proxy, *no_proxy;

    ARRAY(char *) strings;
    bool failed; /* to keep a string */
};

/* Free the result either way. */
s3ckpt_status settings_load(struct s3_settings *settings, const s3ckpt_s3_options *options,
                            char *const *environment, s3ckpt_error *error);
void settings_free(struct s3_settings *settings);

/* An empty variable counts as unset. */
struct setting settings_variable(const struct s3_settings *settings, const char *name);
/* The variable if it is set, else the key of the chosen profile. */
struct setting settings_find(const struct s3_settings *settings, const struct profiles *profiles,
                             const char *variable, const char *key);
bool setting_is_true(struct setting setting);
/* Where STS is, by the same rules as for S3. */
s3ckpt_status settings_sts_endpoint(const struct s3_settings *settings, const struct profiles *profiles,
                                    struct endpoint *endpoint, s3ckpt_error *error);

#endif
