/* These sources ask the container endpoint (ECS, EKS Pod Identity) and EC2's instance metadata. */
#include <string.h>
#include <strings.h>

#include "s3/credentials/parse.h"
#include "s3/credentials/source.h"
#include "s3/text.h"

static const double CONTAINER_STALL_SECONDS = 2;
enum { ATTEMPTS = 3, FIRST_CONTAINER_ATTEMPTS = 5, LARGEST_SETTING = 3600 };

struct metadata_call {
    struct buffer url, token, headers;
    struct http_reply reply;
    double stall_seconds;
};

static void query_free(struct metadata_call *query)
{
    buffer_free(&query->url);
    buffer_free(&query->token);
    buffer_free(&query->headers);
    http_reply_free(&query->reply);
}

static s3ckpt_status ask(struct key_search *search, struct metadata_call *query, const char *method,
                         int attempts)
{
    if (query->url.failed || query->headers.failed)
        return fail_memory(search->call->error);
    return search_send(search,
                       &(struct http_request){.method = method,
                                              .url = query->url.data,
                                              .headers = query->headers.data,
                                              .direct = true,
                                              .stall_seconds = query->stall_seconds},
                       attempts, ATTEMPTS, &query->reply);
}

static s3ckpt_status take_keys(struct key_search *search, const struct metadata_call *query,
                               const char *service, const char *remedy)
{
    const struct buffer *body = &query->reply.body;
    if (!http_succeeded(&query->reply))
        return search_refused(search, service, &query->reply, query->token.data, remedy);
    text_print(search->found.origin, sizeof search->found.origin, "%s", service);
    return search_parsed(search, service,
                         parse_json_keys(&search->found.keys, false, buffer_text(body), body->size));
}

/* Credentials cross the wire in the clear, so plain HTTP must not leave the machine. */
static const char *check_container_url(const char *url)
{
    const char *slashes = strstr(url, "://");
    char origin[300];
    struct endpoint endpoint;
    size_t length = slashes ? (size_t)(slashes + 3 - url) + strcspn(slashes + 3, "/") : 0;
    if (!text_is_token(url) || !text_print(origin, sizeof origin, "%.*s", (int)length, url))
        return "it is not a URL";
    const char *problem = endpoint_parse(&endpoint, origin);
    if (problem || endpoint.tls || endpoint_is_loopback(&endpoint) ||
        text_among(endpoint.host, "169.254.170.2 169.254.170.23 [fd00:ec2::23]"))
        return problem;
    return "plain HTTP is allowed only to loopback and to the fixed addresses of ECS and EKS; use https://";
}

s3ckpt_status container_url(const struct s3_settings *settings, struct buffer *url, s3ckpt_error *error)
{
    struct setting relative = settings_variable(settings, "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    struct setting given =
        relative.value ? relative : settings_variable(settings, "AWS_CONTAINER_CREDENTIALS_FULL_URI");
    if (!given.value)
        return S3CKPT_NOT_FOUND;
    buffer_print(url, "%s%s", relative.value ? "http://169.254.170.2" : "", given.value);
    if (url->failed)
        return fail_memory(error);
    const char *problem = check_container_url(url->data);
    return problem ? setting_refuse(&given, problem, error) : S3CKPT_OK;
}

s3ckpt_status search_container(struct key_search *search)
{
    SCOPED(query_free) struct metadata_call query = {0};
    TRY(container_url(search->settings, &query.url, search->call->error));
    struct setting token = settings_variable(search->settings, "AWS_CONTAINER_AUTHORIZATION_TOKEN");
    const char *file = settings_variable(search->settings, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").value;
    if (file)
        TRY(search_read_token(search, file, &query.token));
    else if (token.value && text_has_control(token.value))
        return setting_refuse(&token, "it holds a line end", search->call->error);
    else if (token.value)
        buffer_print(&query.token, "%s", token.value);
    if (query.token.size)
        buffer_print(&query.headers, "Authorization: %s\n", query.token.data);
    /* The Pod Identity agent refuses a new pod for a moment. A failed renewal is repeated by the caller. */
    query.stall_seconds = CONTAINER_STALL_SECONDS;
    TRY(ask(search, &query, "GET", search->renewing ? 1 : FIRST_CONTAINER_ATTEMPTS));
    return take_keys(search, &query, "the container endpoint",
                     "Check the task's role or the pod's identity, and the AWS_CONTAINER_* variables.");
}

s3ckpt_status instance_url(const struct key_search *search, struct buffer *url)
{
    const struct s3_settings *settings = search->settings;
    if (setting_is_true(settings_variable(settings, "AWS_EC2_METADATA_DISABLED")))
        return S3CKPT_NOT_FOUND;
    struct setting given = settings_find(settings, &search->profiles, "AWS_EC2_METADATA_SERVICE_ENDPOINT",
                                         "ec2_metadata_service_endpoint");
    struct setting mode = settings_find(settings, &search->profiles, "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
                                        "ec2_metadata_service_endpoint_mode");
    if (!given.value)
        given.value = mode.value && strcasecmp(mode.value, "ipv6") == 0 ? "http://[fd00:ec2::254]"
                                                                        : "http://169.254.169.254";
    struct endpoint endpoint;
    const char *problem = endpoint_parse(&endpoint, given.value);
    if (problem)
        return setting_refuse(&given, problem, search->call->error);
    buffer_print(url, "%s://%s%s/latest/", endpoint.tls ? "https" : "http", endpoint.host, endpoint.path);
    return S3CKPT_OK;
}

#define INSTANCE "the instance's metadata"
#define INSTANCE_REMEDY                                                                                      \
    "Check the instance's role; in a container, its metadata hop limit must be at least 2."

static bool lacks_sessions(const struct http_reply *reply)
{
    return reply->outcome == HTTP_STALLED || (reply->status >= 403 && reply->status <= 405);
}

/* Gets an IMDSv2 token and sets its header, or sets no header if only IMDSv1 works. */
static s3ckpt_status open_session(struct key_search *search, struct metadata_call *query, int attempts)
{
    const struct http_reply *reply = &query->reply;
    buffer_print(&query->url, "api/token");
    buffer_print(&query->headers, "x-aws-ec2-metadata-token-ttl-seconds: 60\n");
    /* A refusal, or silence on an open connection, means IMDSv1, so it is not retried. */
    do
        TRY(ask(search, query, "PUT", 1));
    while (--attempts > 0 && !http_succeeded(reply) && !lacks_sessions(reply));
    buffer_truncate(&query->headers, 0);
    if (http_succeeded(reply) && text_is_token(buffer_text(&reply->body))) {
        buffer_print(&query->headers, "x-aws-ec2-metadata-token: %s\n", reply->body.data);
        return S3CKPT_OK;
    }
    if (reply->outcome == HTTP_UNREACHABLE && !search->renewing)
        return S3CKPT_NOT_FOUND;
    bool older = lacks_sessions(reply);
    if (older && !setting_is_true(settings_find(search->settings, &search->profiles,
                                                "AWS_EC2_METADATA_V1_DISABLED", "ec2_metadata_v1_disabled")))
        return S3CKPT_OK;
    if (http_succeeded(reply))
        return search_parsed(search, INSTANCE, "it is not a token");
    s3ckpt_status status = search_refused(search, INSTANCE, reply, NULL, INSTANCE_REMEDY);
    search->transient &= search->renewing || !older;
    return status;
}

/* Reads a positive number, which is 1 if it is unset. */
static s3ckpt_status read_count(const struct key_search *search, const char *variable, const char *key,
                                int *count)
{
    struct setting setting = settings_find(search->settings, &search->profiles, variable, key);
    uint64_t value = 0;
    const char *rest = text_number(setting.value ? setting.value : "1", &value);
    *count = (int)MIN(value, LARGEST_SETTING);
    if (!rest || *rest || !value)
        return setting_refuse(&setting, "it must be a whole number above 0", search->call->error);
    return S3CKPT_OK;
}

s3ckpt_status search_instance(struct key_search *search)
{
    SCOPED(query_free) struct metadata_call query = {0};
    TRY(instance_url(search, &query.url));
    size_t base = query.url.size;
    int seconds, attempts;
    TRY(read_count(search, "AWS_METADATA_SERVICE_TIMEOUT", "metadata_service_timeout", &seconds));
    TRY(read_count(search, "AWS_METADATA_SERVICE_NUM_ATTEMPTS", "metadata_service_num_attempts", &attempts));
    query.stall_seconds = seconds;
    TRY(open_session(search, &query, attempts));
    buffer_truncate(&query.url, base);
    buffer_print(&query.url, "meta-data/iam/security-credentials/");
    TRY(ask(search, &query, "GET", attempts));
    struct http_reply *reply = &query.reply;
    /* The instance has no role, or belongs to another cloud that answers at the same address. */
    if (!search->renewing && (reply->status == 404 || reply->status == 403 || !reply->status))
        return S3CKPT_NOT_FOUND;
    if (http_succeeded(reply)) {
        buffer_truncate(&reply->body, strcspn(buffer_text(&reply->body), "\r\n"));
        url_encode(&query.url, buffer_text(&reply->body), false);
        TRY(ask(search, &query, "GET", attempts));
    }
    return take_keys(search, &query, INSTANCE, INSTANCE_REMEDY);
}
