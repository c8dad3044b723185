/* The sources of credentials are tried in botocore's order. */
#include <string.h>
#include <strings.h>

#include "s3/credentials/parse.h"
#include "s3/credentials/source.h"

enum { MOST_CHAINED_ROLES = 8 };

static struct setting get(const struct key_search *search, const char *profile, const char *key)
{
    return profile_get(&search->profiles, IN_EITHER, profile, NULL, key);
}

static s3ckpt_status found_at(struct key_search *search, s3ckpt_status status, const char *kind,
                              const char *name)
{
    if (status == S3CKPT_OK)
        text_print(search->found.origin, sizeof search->found.origin, "%s \"%s\"", kind, name);
    return status;
}

static s3ckpt_status take_keys(struct key_search *search, struct setting id, struct setting secret,
                               struct setting token)
{
    s3ckpt_error *error = search->call->error;
    if (!id.value)
        return S3CKPT_NOT_FOUND;
    if (!secret.value) {
        char problem[96];
        text_print(problem, sizeof problem, "%s must be set beside it", secret.name);
        return setting_refuse(&id, problem, error);
    }
    TRY(setting_check_word(&id, error));
    TRY(setting_check_word(&token, error));
    /* Some stores allow any password, so only obvious typing errors are refused. */
    size_t length = strlen(secret.value);
    if (strpbrk(secret.value, "\r\n") || strstr(secret.value, " #") || strstr(secret.value, " ;") ||
        (strchr("\"'", *secret.value) && secret.value[length - 1] == *secret.value))
        TRY(setting_check_word(&secret, error));
    const char *flaw = keys_set(&search->found.keys, id.value, secret.value, token.value, NULL);
    return flaw ? setting_refuse(&id, flaw, error) : S3CKPT_OK;
}

static s3ckpt_status search_options(struct key_search *search)
{
    const s3ckpt_s3_options *options = &search->settings->options;
    text_print(search->found.origin, sizeof search->found.origin, "the options%s",
               options->anonymous ? ", which ask for anonymous requests" : "");
    if (options->anonymous)
        return S3CKPT_OK;
    return take_keys(search, (struct setting){.value = options->access_key_id, .name = "access_key_id"},
                     (struct setting){.value = options->secret_access_key, .name = "secret_access_key"},
                     (struct setting){.value = options->session_token, .name = "session_token"});
}

static s3ckpt_status search_variables(struct key_search *search)
{
    const struct s3_settings *settings = search->settings;
    struct setting token = settings_variable(settings, "AWS_SECURITY_TOKEN");
    text_print(search->found.origin, sizeof search->found.origin,
               "the environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY)");
    return take_keys(search, settings_variable(settings, "AWS_ACCESS_KEY_ID"),
                     settings_variable(settings, "AWS_SECRET_ACCESS_KEY"),
                     token.value ? token : settings_variable(settings, "AWS_SESSION_TOKEN"));
}

/* A profile that the caller chose outranks the environment. */
static s3ckpt_status search_environment(struct key_search *search)
{
    return search->settings->options.profile ? S3CKPT_NOT_FOUND : search_variables(search);
}

static s3ckpt_status search_file(struct key_search *search, enum profile_files file, const char *profile)
{
    const struct profiles *profiles = &search->profiles;
    struct setting token = profile_get(profiles, file, profile, NULL, "aws_security_token");
    return found_at(
        search,
        take_keys(search, profile_get(profiles, file, profile, NULL, "aws_access_key_id"),
                  profile_get(profiles, file, profile, NULL, "aws_secret_access_key"),
                  token.value ? token : profile_get(profiles, file, profile, NULL, "aws_session_token")),
        "profile", profile);
}

static struct setting role_setting(const struct key_search *search, const char *profile, const char *variable,
                                   const char *key)
{
    struct setting setting = variable ? settings_variable(search->settings, variable) : (struct setting){0};
    return setting.value ? setting : get(search, profile, key);
}

static s3ckpt_status search_web_identity(struct key_search *search, const char *profile, bool variables)
{
    struct setting file = role_setting(search, profile, variables ? "AWS_WEB_IDENTITY_TOKEN_FILE" : NULL,
                                       "web_identity_token_file");
    struct setting arn = role_setting(search, profile, variables ? "AWS_ROLE_ARN" : NULL, "role_arn");
    struct setting name =
        role_setting(search, profile, variables ? "AWS_ROLE_SESSION_NAME" : NULL, "role_session_name");
    if (!file.value)
        return S3CKPT_NOT_FOUND;
    if (!arn.value)
        return setting_refuse(&file, "AWS_ROLE_ARN or role_arn must be set beside it", search->call->error);
    TRY(setting_check_word(&arn, search->call->error));
    struct sts_role role = {.arn = arn.value, .session_name = name.value, .token_file = file.value};
    return found_at(search, search_role(search, &role), "web identity role", arn.value);
}

/*
 * Only the AWS CLI can renew a session of SSO or `aws login`, so such a profile needs a credential_process.
 * No later source may stand in for it, since that would be another identity.
 */
static s3ckpt_status search_process_or_session(struct key_search *search, const char *profile,
                                               struct setting session)
{
    struct setting command = get(search, profile, "credential_process");
    if (command.value)
        return found_at(search, search_process(search, &command), "the credential_process of profile",
                        profile);
    if (!session.value)
        return S3CKPT_NOT_FOUND;
    char remedy[512];
    text_print(
        remedy, sizeof remedy,
        "SSO and `aws login` work through another profile that has `credential_process = aws configure "
        "export-credentials --profile %s --format process`",
        profile);
    return setting_refuse(&session, remedy, search->call->error);
}

/* Tries every source that a profile can name, except a role that needs other credentials. */
static s3ckpt_status search_plain(struct key_search *search, const char *profile, bool variables)
{
    struct setting sso = get(search, profile, "sso_account_id");
    if (!sso.value)
        sso = get(search, profile, "sso_role_name");
    s3ckpt_status status = search_web_identity(search, profile, variables);
    if (status == S3CKPT_NOT_FOUND && !sso.value)
        status = search_file(search, IN_CREDENTIALS, profile);
    if (status == S3CKPT_NOT_FOUND)
        status = search_process_or_session(search, profile,
                                           sso.value ? sso : get(search, profile, "login_session"));
    return status == S3CKPT_NOT_FOUND ? search_file(search, IN_CONFIG, profile) : status;
}

static bool assumes_role(const struct key_search *search, const char *profile)
{
    return get(search, profile, "role_arn").value && !get(search, profile, "web_identity_token_file").value;
}

static s3ckpt_status search_named_source(struct key_search *search, const struct setting *source)
{
    if (strcasecmp(source->value, "Environment") == 0)
        return search_variables(search);
    if (strcasecmp(source->value, "EcsContainer") == 0)
        return search_container(search);
    if (strcasecmp(source->value, "Ec2InstanceMetadata") == 0)
        return search_instance(search);
    return setting_refuse(source, "it must be Environment, EcsContainer or Ec2InstanceMetadata",
                          search->call->error);
}

static s3ckpt_status search_assumed(struct key_search *search, const char *profile, int depth)
{
    s3ckpt_error *error = search->call->error;
    struct setting arn = get(search, profile, "role_arn"), mfa = get(search, profile, "mfa_serial");
    struct setting parent = get(search, profile, "source_profile"),
                   named = get(search, profile, "credential_source");
    TRY(setting_check_word(&arn, error));
    if (mfa.value)
        return setting_refuse(&mfa, "a running job cannot ask for a code; use credential_process", error);
    if (!parent.value == !named.value)
        return setting_refuse(&arn, "it needs exactly one of source_profile and credential_source", error);
    if (parent.value && !profile_exists(&search->profiles, parent.value))
        return setting_refuse(&parent, "there is no such profile", error);
    if (depth == MOST_CHAINED_ROLES)
        return setting_refuse(&arn, "its source profiles go round in a circle", error);

    s3ckpt_status status;
    if (named.value)
        status = search_named_source(search, &named);
    else if (assumes_role(search, parent.value) && !get(search, parent.value, "aws_access_key_id").value)
        status = search_assumed(search, parent.value, depth + 1);
    else
        status = search_plain(search, parent.value, false);
    if (status == S3CKPT_NOT_FOUND)
        return setting_refuse(named.value ? &named : &parent, "it has no credentials to give", error);
    TRY(status);
    struct sts_role role = {.arn = arn.value,
                            .session_name = get(search, profile, "role_session_name").value,
                            .external_id = get(search, profile, "external_id").value,
                            .duration = get(search, profile, "duration_seconds").value};
    return found_at(search, search_role(search, &role), "role", arn.value);
}

static s3ckpt_status search_profile(struct key_search *search)
{
    const struct s3_settings *settings = search->settings;
    return assumes_role(search, settings->profile)
               ? search_assumed(search, settings->profile, 0)
               : search_plain(search, settings->profile, !settings->options.profile);
}

s3ckpt_status search_chain(struct key_search *search, enum credential_source only)
{
    static s3ckpt_status (*const sources[])(struct key_search *) = {[SOURCE_OPTIONS] = search_options,
                                                                    [SOURCE_ENVIRONMENT] = search_environment,
                                                                    [SOURCE_PROFILE] = search_profile,
                                                                    [SOURCE_CONTAINER] = search_container,
                                                                    [SOURCE_INSTANCE] = search_instance};
    const struct s3_settings *settings = search->settings;
    s3ckpt_error *error = search->call->error;
    search->renewing = only != SOURCE_NONE;
    s3ckpt_status status =
        profiles_load(&search->profiles, settings->config_path, settings->credentials_path, error);
    bool loaded = status == S3CKPT_OK;
    if (loaded)
        status = S3CKPT_NOT_FOUND;
    for (size_t i = SOURCE_OPTIONS; i < COUNT_OF(sources) && status == S3CKPT_NOT_FOUND; i++) {
        search->found.source = (enum credential_source)i;
        if (!search->renewing || i == only)
            status = sources[i](search);
    }
    profiles_free(&search->profiles);
    /* Another program may be rewriting the files. */
    search->transient |= search->renewing && (!loaded || status == S3CKPT_NOT_FOUND);
    if (status != S3CKPT_NOT_FOUND)
        return status;
    return fail(
        error, S3CKPT_DENIED,
        "no credentials were found in the environment, in profile \"%s\", or from a container or instance "
        "role. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; a public bucket needs none, "
        "with --no-sign-request or the `anonymous` option.",
        settings->profile);
}
