/* Assuming a role through STS, with keys or with a web identity token. */
#include <string.h>

#include "s3/credentials/parse.h"
#include "s3/credentials/source.h"

static const double STALL_SECONDS = 8;
enum { ATTEMPTS = 5 };

struct inquiry {
    const char *action;
    struct buffer token, form, headers;
    struct target target;
    struct http_reply reply;
};

static bool write_request(const struct search *search, const struct role *role, struct inquiry *inquiry)
{
    static const char FORM[] = "application/x-www-form-urlencoded";
    char session[64], hash[SHA256_HEX_SIZE];
    text_print(session, sizeof session, "s3ckpt-%lld", (long long)(search->now_ms / 1000));
    struct fields form = {0}, headers = {0};
    fields_set(&form, "Action", inquiry->action);
    fields_set(&form, "Version", "2011-06-15");
    fields_set(&form, "RoleArn", role->arn);
    fields_set(&form, "RoleSessionName", role->session_name ? role->session_name : session);
    fields_set(&form, "ExternalId", role->external_id);
    fields_set(&form, "DurationSeconds", role->duration);
    fields_set(&form, "WebIdentityToken", inquiry->token.data);
    fields_encode(&inquiry->form, &form);
    if (role->token_file) {
        buffer_print(&inquiry->headers, "content-type: %s\n", FORM);
        return !inquiry->form.failed && !inquiry->headers.failed;
    }
    fields_set(&headers, "content-type", FORM);
    return !inquiry->form.failed &&
           digest_sha256(hash, &(struct iovec){inquiry->form.data, inquiry->form.size}, 1) &&
           sign_request(&inquiry->headers, &(struct signing){.method = "POST",
                                                             .host = inquiry->target.host.data,
                                                             .path = inquiry->target.path.data,
                                                             .query = "",
                                                             .headers = &headers,
                                                             .payload_hash = hash,
                                                             .region = search->settings->region,
                                                             .service = "sts",
                                                             .keys = &search->found.keys,
                                                             .now_ms = search->now_ms});
}

static s3ckpt_status inquire(struct search *search, const struct role *role, struct inquiry *inquiry)
{
    s3ckpt_error *error = search->call->error;
    struct endpoint endpoint;
    TRY(settings_sts_endpoint(search->settings, &search->profiles, &endpoint, error));
    if (role->token_file)
        TRY(search_read_token(search, role->token_file, &inquiry->token));
    if (!target_build(
            &inquiry->target,
            &(struct place){.endpoint = &endpoint, .service = "sts", .region = search->settings->region}) ||
        !write_request(search, role, inquiry))
        return fail_memory(error);
    struct http_reply *reply = &inquiry->reply;
    TRY(search_ask(search,
                   &(struct http_request){.method = "POST",
                                          .url = inquiry->target.url.data,
                                          .headers = inquiry->headers.data,
                                          .spans = &(struct iovec){inquiry->form.data, inquiry->form.size},
                                          .span_count = 1,
                                          .stall_seconds = STALL_SECONDS},
                   (struct attempt_limits){.passing = ATTEMPTS}, reply));
    char service[768];
    text_print(service, sizeof service, "%s of %s at %s", inquiry->action, role->arn,
               inquiry->target.url.data);
    if (!http_succeeded(reply))
        return search_refused(search, service, reply, inquiry->token.data,
                              "Check the role's name and trust policy, and AWS_ENDPOINT_URL_STS.");
    return search_parsed(
        search, service,
        parse_sts_keys(&search->found.keys, inquiry->action, reply->body.data, reply->body.size));
}

s3ckpt_status search_role(struct search *search, const struct role *role)
{
    struct inquiry inquiry = {.action = role->token_file ? "AssumeRoleWithWebIdentity" : "AssumeRole"};
    s3ckpt_status status = inquire(search, role, &inquiry);
    buffer_free(&inquiry.token);
    buffer_free(&inquiry.form);
    buffer_free(&inquiry.headers);
    target_free(&inquiry.target);
    http_reply_free(&inquiry.reply);
    return status;
}
