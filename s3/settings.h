/* The settings combine the options, the environment and the AWS files, once, when the client opens. */
#ifndef S3_SETTINGS_H
#define S3_SETTINGS_H

#include "s3/endpoint.h"
#include "s3/profile.h"

#define DEFAULT_STALL_SECONDS 20.0
/* This outlasts an outage of five minutes. */
#define DEFAULT_RETRY_SECONDS 400.0

/* The settings own all of their strings. */
struct s3_settings {
    s3ckpt_s3_options options; /* Defaults are filled in, and empty strings are NULL. */
    /* This is a copy, since workers must not read the environment while the trainer changes it. */
    char **environment;
    const char *config_path, *credentials_path;
    const char *profile;
    char region[REGION_SIZE];
    struct endpoint endpoint;
    bool no_crc_on_writes, no_crc_on_reads; /* The user asked for checksums only "when_required". */
    const char *ca_bundle, *http_proxy, *https_proxy, *no_proxy;

    ARRAY(char *) strings;
    bool failed; /* Memory ran out while copying a string. */
};

/* Free `settings` even on failure. */
s3ckpt_status settings_load(struct s3_settings *settings, const s3ckpt_s3_options *options,
                            char *const *environment, s3ckpt_error *error);
void settings_free(struct s3_settings *settings);

/* An empty variable counts as unset. */
struct setting settings_variable(const struct s3_settings *settings, const char *name);
/* Returns the variable if it is set, or else the key of the chosen profile. */
struct setting settings_find(const struct s3_settings *settings, const struct profiles *profiles,
                             const char *variable, const char *key);
bool setting_is_true(struct setting setting);
/* Finds the endpoint of STS, by the same rules as that of S3. */
s3ckpt_status settings_sts_endpoint(const struct s3_settings *settings, const struct profiles *profiles,
                                    struct endpoint *endpoint, s3ckpt_error *error);

#endif
