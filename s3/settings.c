#include "s3/settings.h"

#include <curl/curl.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/fork.h"
#include "s3/text.h"

/* Returns a copy that the settings own, or NULL if the text is NULL or empty. */
static char *keep(struct s3_settings *settings, const char *text)
{
    if (!text || !*text)
        return NULL;
    char *copy = strdup(text);
    if (copy && array_push(&settings->strings, copy))
        return copy;
    free(copy);
    settings->failed = true;
    return NULL;
}

/* Services and batch jobs often run without HOME. Returns false if the user has no home at all. */
static bool append_home(struct buffer *path, const struct s3_settings *settings)
{
    const char *home = settings_variable(settings, "HOME").value;
    char strings[16384];
    struct passwd entry, *found = NULL;
    if (!home) {
        fork_block();
        getpwuid_r(getuid(), &entry, strings, sizeof strings, &found);
        fork_unblock();
    }
    if (home || found)
        buffer_print(path, "%s", home ? home : found->pw_dir);
    return home || found;
}

/* Appends the value of the $NAME or ${NAME} that starts `text`, or else one byte. Returns what follows. */
static const char *append_expanded(struct buffer *path, const struct s3_settings *settings, const char *text)
{
    char name[128];
    bool braced = text_starts(text, "${");
    const char *start = text + 1 + braced;
    size_t length = strspn(start, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
    bool named = *text == '$' && (!braced || start[length] == '}') &&
                 text_print(name, sizeof name, "%.*s", (int)length, start);
    const char *value = named ? settings_variable(settings, name).value : NULL;
    buffer_append(path, value ? value : text, value ? strlen(value) : 1);
    return value ? start + length + braced : text + 1;
}

/* Expands "~/" and variables, which no shell does for a path in a pod's or a service's definition. */
static const char *keep_path(struct s3_settings *settings, const char *text)
{
    SCOPED(buffer_free) struct buffer path = {0};
    if (text_starts(text, "~/") && !append_home(&path, settings))
        return NULL;
    for (text += text_starts(text, "~/"); *text;)
        text = append_expanded(&path, settings, text);
    settings->failed |= path.failed;
    return keep(settings, path.data);
}

struct setting settings_variable(const struct s3_settings *settings, const char *name)
{
    size_t length = strlen(name);
    for (char **entry = settings->environment; *entry; entry++)
        if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=' && (*entry)[length + 1])
            return (struct setting){.value = *entry + length + 1, .name = name};
    return (struct setting){.name = name};
}

static struct setting either(struct setting first, struct setting second)
{
    return first.value ? first : second;
}

static const char *either_variable(const struct s3_settings *settings, const char *first, const char *second)
{
    return either(settings_variable(settings, first), settings_variable(settings, second)).value;
}

struct setting settings_find(const struct s3_settings *settings, const struct profiles *profiles,
                             const char *variable, const char *key)
{
    return either(settings_variable(settings, variable),
                  profile_get(profiles, IN_EITHER, settings->profile, NULL, key));
}

bool setting_is_true(struct setting setting)
{
    return setting.value && strcasecmp(setting.value, "true") == 0;
}

static s3ckpt_status copy_environment(struct s3_settings *settings, char *const *environment,
                                      s3ckpt_error *error)
{
    size_t count = 0, kept = 0;
    while (environment && environment[count])
        count++;
    settings->environment = (char **)calloc(count + 1, sizeof *settings->environment);
    if (!settings->environment)
        return fail_memory(error);
    for (size_t i = 0; i < count; i++) {
        settings->environment[kept] = keep(settings, environment[i]);
        kept += settings->environment[kept] != NULL;
    }
    return S3CKPT_OK;
}

static s3ckpt_status copy_options(struct s3_settings *settings, const s3ckpt_s3_options *given,
                                  s3ckpt_error *error)
{
    s3ckpt_s3_options *options = &settings->options;
    TRY(options_copy(options, sizeof *options, given, "s3ckpt_s3_options", error));
    const char **strings[] = {&options->endpoint,      &options->region,        &options->profile,
                              &options->access_key_id, &options->session_token, &options->secret_access_key,
                              &options->ca_bundle,     &options->storage_class, &options->encryption,
                              &options->kms_key_id};
    for (size_t i = 0; i < COUNT_OF(strings); i++)
        *strings[i] = keep(settings, *strings[i]);
    if (settings->failed)
        return fail_memory(error);
    if (!(options->stall_seconds >= 0) || !(options->retry_seconds >= 0))
        return fail(error, S3CKPT_INVALID, "stall_seconds and retry_seconds must not be negative");
    if (options->stall_seconds == 0)
        options->stall_seconds = DEFAULT_STALL_SECONDS;
    if (options->retry_seconds == 0)
        options->retry_seconds = DEFAULT_RETRY_SECONDS;
    if ((unsigned)options->addressing > S3CKPT_ADDRESSING_VIRTUAL)
        return fail(error, S3CKPT_INVALID, "addressing must be auto, path or virtual");
    if (!options->access_key_id != !options->secret_access_key ||
        (options->session_token && !options->access_key_id))
        return fail(error, S3CKPT_INVALID, "give both access_key_id and secret_access_key, or neither");
    if (options->anonymous && options->access_key_id)
        return fail(error, S3CKPT_INVALID, "give either anonymous or access_key_id, not both");
    if (options->kms_key_id && !options->encryption)
        options->encryption = "aws:kms";
    if (options->encryption &&
        !text_among(options->encryption,
                    options->kms_key_id ? "aws:kms aws:kms:dsse" : "AES256 aws:kms aws:kms:dsse"))
        return fail(error, S3CKPT_INVALID,
                    "encryption must be AES256 or aws:kms, and only aws:kms takes a key id");
    TRY(setting_check_word(&(struct setting){.value = options->kms_key_id, .name = "kms_key_id"}, error));
    return setting_check_word(&(struct setting){.value = options->storage_class, .name = "storage_class"},
                              error);
}

static s3ckpt_status choose_profile(struct s3_settings *settings, struct profiles *profiles,
                                    s3ckpt_error *error)
{
    const char *config = settings_variable(settings, "AWS_CONFIG_FILE").value;
    const char *credentials = settings_variable(settings, "AWS_SHARED_CREDENTIALS_FILE").value;
    settings->config_path = keep_path(settings, config ? config : "~/.aws/config");
    settings->credentials_path = keep_path(settings, credentials ? credentials : "~/.aws/credentials");
    TRY(profiles_load(profiles, settings->config_path, settings->credentials_path, error));
    const char *named = settings->options.profile;
    if (!named)
        named = either_variable(settings, "AWS_DEFAULT_PROFILE", "AWS_PROFILE");
    settings->profile = named ? named : "default";
    if (named && !profile_exists(profiles, named))
        return fail(error, S3CKPT_INVALID,
                    "there is no profile \"%s\": add [profile %s] to %s or [%s] to %s, or unset AWS_PROFILE",
                    named, named, settings->config_path ? settings->config_path : "the config file", named,
                    settings->credentials_path ? settings->credentials_path : "the credentials file");
    return S3CKPT_OK;
}

static s3ckpt_status find_endpoint(const struct s3_settings *settings, const struct profiles *profiles,
                                   const char *service, const char *variable, struct setting url,
                                   struct endpoint *endpoint, s3ckpt_error *error)
{
    if (!url.value &&
        !setting_is_true(settings_find(settings, profiles, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                                       "ignore_configured_endpoint_urls"))) {
        url = either(settings_variable(settings, variable), settings_variable(settings, "AWS_ENDPOINT_URL"));
        struct setting services = profile_get(profiles, IN_EITHER, settings->profile, NULL, "services");
        if (!url.value && services.value) {
            if (!services_exist(profiles, services.value))
                return setting_refuse(&services, "the config file has no [services] section of that name",
                                      error);
            url = services_get(profiles, services.value, service, "endpoint_url");
        }
        url = either(url, profile_get(profiles, IN_EITHER, settings->profile, NULL, "endpoint_url"));
    }
    if (!url.value) {
        *endpoint = (struct endpoint){
            .tls = true,
            .aws = true,
            .fips = setting_is_true(
                settings_find(settings, profiles, "AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint")),
            .dualstack = setting_is_true(
                settings_find(settings, profiles, "AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint"))};
        return S3CKPT_OK;
    }
    TRY(setting_check_word(&url, error));
    const char *problem = endpoint_parse(endpoint, url.value);
    return problem ? setting_refuse(&url, problem, error) : S3CKPT_OK;
}

s3ckpt_status settings_sts_endpoint(const struct s3_settings *settings, const struct profiles *profiles,
                                    struct endpoint *endpoint, s3ckpt_error *error)
{
    TRY(find_endpoint(settings, profiles, "sts", "AWS_ENDPOINT_URL_STS", (struct setting){0}, endpoint,
                      error));
    endpoint->fips |= settings->endpoint.fips;
    endpoint->global = settings->endpoint.global;
    return S3CKPT_OK;
}

static s3ckpt_status locate_store(struct s3_settings *settings, const struct profiles *profiles,
                                  s3ckpt_error *error)
{
    s3ckpt_s3_options *options = &settings->options;
    struct setting region = either((struct setting){.value = options->region, .name = "the region"},
                                   either(settings_variable(settings, "AWS_REGION"),
                                          settings_find(settings, profiles, "AWS_DEFAULT_REGION", "region")));
    TRY(setting_check_word(&region, error));
    if (region.value && !region_is_valid(region.value))
        return setting_refuse(&region, "a region is a name such as us-east-1", error);
    text_print(settings->region, sizeof settings->region, "%s", region.value ? region.value : "us-east-1");

    TRY(find_endpoint(settings, profiles, "s3", "AWS_ENDPOINT_URL_S3",
                      (struct setting){.value = options->endpoint, .name = "the endpoint"},
                      &settings->endpoint, error));
    region_resolve(settings->region, &settings->endpoint);
    struct setting dualstack =
        profile_get(profiles, IN_EITHER, settings->profile, "s3", "use_dualstack_endpoint");
    settings->endpoint.dualstack |= setting_is_true(dualstack);
    if (settings->endpoint.aws && settings->endpoint.fips && text_starts(settings->region, "cn-"))
        return setting_refuse(&region, "China has no FIPS endpoints; unset AWS_USE_FIPS_ENDPOINT", error);

    struct setting style = profile_get(profiles, IN_EITHER, settings->profile, "s3", "addressing_style");
    if (options->addressing != S3CKPT_ADDRESSING_AUTO || !style.value || strcmp(style.value, "auto") == 0)
        return S3CKPT_OK;
    if (!text_among(style.value, "path virtual"))
        return setting_refuse(&style, "it must be auto, path or virtual", error);
    options->addressing = *style.value == 'p' ? S3CKPT_ADDRESSING_PATH : S3CKPT_ADDRESSING_VIRTUAL;
    return S3CKPT_OK;
}

/* A libcurl that came in a wheel was built for another distribution, and may look in the wrong place. */
static const char *system_ca_bundle(void)
{
    fork_block();
    const char *built_in = curl_version_info(CURLVERSION_NOW)->cainfo;
    fork_unblock();
    const char *places[] = {built_in, "/etc/ssl/certs/ca-certificates.crt",
                            "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
                            "/etc/ssl/cert.pem"};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (places[i] && access(places[i], R_OK) == 0)
            return places[i];
    return NULL;
}

/* Setting the lower-case variable to nothing turns the other off. */
static const char *proxy_variable(const struct s3_settings *settings, const char *lower, const char *upper)
{
    for (char **entry = settings->environment; *entry; entry++)
        if (text_starts(*entry, lower) && strcmp(*entry + strlen(lower), "=") == 0)
            return NULL;
    return either_variable(settings, lower, upper);
}

static s3ckpt_status find_transport(struct s3_settings *settings, const struct profiles *profiles,
                                    s3ckpt_error *error)
{
    struct setting bundle =
        either((struct setting){.value = settings->options.ca_bundle, .name = "the CA bundle"},
               either(settings_find(settings, profiles, "AWS_CA_BUNDLE", "ca_bundle"),
                      settings_variable(settings, "REQUESTS_CA_BUNDLE")));
    settings->ca_bundle = bundle.value ? keep_path(settings, bundle.value) : system_ca_bundle();
    if (bundle.value && settings->endpoint.tls && !settings->failed &&
        (!settings->ca_bundle || access(settings->ca_bundle, R_OK) != 0))
        return setting_refuse(&bundle, "it must name a readable file of certificates", error);
    settings->http_proxy = proxy_variable(settings, "http_proxy", "HTTP_PROXY");
    settings->https_proxy = proxy_variable(settings, "https_proxy", "HTTPS_PROXY");
    settings->no_proxy = proxy_variable(settings, "no_proxy", "NO_PROXY");
    return S3CKPT_OK;
}

static s3ckpt_status read_checksum_rule(struct setting rule, bool *when_required, s3ckpt_error *error)
{
    *when_required = rule.value && strcasecmp(rule.value, "when_required") == 0;
    if (rule.value && !*when_required && strcasecmp(rule.value, "when_supported") != 0)
        return setting_refuse(&rule, "it must be when_supported or when_required", error);
    return S3CKPT_OK;
}

static s3ckpt_status find_checksum_rules(struct s3_settings *settings, const struct profiles *profiles,
                                         s3ckpt_error *error)
{
    TRY(read_checksum_rule(
        settings_find(settings, profiles, "AWS_REQUEST_CHECKSUM_CALCULATION", "request_checksum_calculation"),
        &settings->no_crc_on_writes, error));
    return read_checksum_rule(
        settings_find(settings, profiles, "AWS_RESPONSE_CHECKSUM_VALIDATION", "response_checksum_validation"),
        &settings->no_crc_on_reads, error);
}

s3ckpt_status settings_load(struct s3_settings *settings, const s3ckpt_s3_options *options,
                            char *const *environment, s3ckpt_error *error)
{
    *settings = (struct s3_settings){0};
    TRY(copy_environment(settings, environment, error));
    TRY(copy_options(settings, options, error));
    struct profiles profiles = {0};
    s3ckpt_status status = choose_profile(settings, &profiles, error);
    if (status == S3CKPT_OK)
        status = locate_store(settings, &profiles, error);
    if (status == S3CKPT_OK)
        status = find_transport(settings, &profiles, error);
    if (status == S3CKPT_OK)
        status = find_checksum_rules(settings, &profiles, error);
    profiles_free(&profiles);
    return settings->failed ? fail_memory(error) : status;
}

void settings_free(struct s3_settings *settings)
{
    for (size_t i = 0; i < settings->strings.count; i++) {
        explicit_bzero(settings->strings.items[i], strlen(settings->strings.items[i]));
        free(settings->strings.items[i]);
    }
    free((void *)settings->strings.items);
    free((void *)settings->environment);
    *settings = (struct s3_settings){0};
}
