/* This source assumes a role through STS, with keys or with a web identity token. */

#include "s3/credentials/parse.h"
#include "s3/credentials/source.h"

static const double STALL_SECONDS = 8;
enum { ATTEMPTS = 5 };

struct sts_call {
    const char *action;
    struct buffer token, form, headers;
    struct url url;
    struct http_reply reply;
};

static bool write_request(const struct key_search *search, const struct sts_role *role, struct sts_call *sts)
{
    static const char FORM[] = "application/x-www-form-urlencoded";
    char session[64], hash[SHA256_HEX_SIZE];
    text_print(session, sizeof session, "s3ckpt-%lld", (long long)(search->now_ms / 1000));
    struct fields form = {0}, headers = {0};
    fields_set(&form, "Action", sts->action);
    fields_set(&form, "Version", "2011-06-15");
    fields_set(&form, "RoleArn", role->arn);
    fields_set(&form, "RoleSessionName", role->session_name ? role->session_name : session);
    fields_set(&form, "ExternalId", role->external_id);
    fields_set(&form, "DurationSeconds", role->duration);
    fields_set(&form, "WebIdentityToken", sts->token.data);
    fields_encode(&sts->form, &form);
    if (role->token_file) {
        buffer_print(&sts->headers, "content-type: %s\n", FORM);
        return !sts->form.failed && !sts->headers.failed;
    }
    fields_set(&headers, "content-type", FORM);
    return !sts->form.failed && digest_sha256(hash, &(struct iovec){sts->form.data, sts->form.size}, 1) &&
           sign_request(&sts->headers, &(struct signing){.method = "POST",
                                                         .host = sts->url.host.data,
                                                         .path = sts->url.path.data,
                                                         .query = "",
                                                         .headers = &headers,
                                                         .payload_hash = hash,
                                                         .region = search->settings->region,
                                                         .service = "sts",
                                                         .keys = &search->found.keys,
                                                         .now_ms = search->now_ms});
}

static s3ckpt_status assume_role(struct key_search *search, const struct sts_role *role, struct sts_call *sts)
{
    s3ckpt_error *error = search->call->error;
    struct endpoint endpoint;
    TRY(settings_sts_endpoint(search->settings, &search->profiles, &endpoint, search->call->error));
    if (role->token_file)
        TRY(search_read_token(search, role->token_file, &sts->token));
    if (!url_build(&sts->url, &(struct url_spec){.endpoint = &endpoint,
                                                 .service = "sts",
                                                 .region = search->settings->region}) ||
        !write_request(search, role, sts))
        return fail_memory(error);
    struct http_reply *reply = &sts->reply;
    TRY(search_send(search,
                    &(struct http_request){.method = "POST",
                                           .url = sts->url.text.data,
                                           .headers = sts->headers.data,
                                           .spans = &(struct iovec){sts->form.data, sts->form.size},
                                           .span_count = 1,
                                           .stall_seconds = STALL_SECONDS},
                    1, ATTEMPTS, reply));
    char service[768];
    text_print(service, sizeof service, "%s of %s at %s", sts->action, role->arn, sts->url.text.data);
    if (!http_succeeded(reply))
        return search_refused(search, service, reply, sts->token.data,
                              "Check the role's name and trust policy, and AWS_ENDPOINT_URL_STS.");
    return search_parsed(
        search, service,
        parse_sts_keys(&search->found.keys, sts->action, reply->body.data, reply->body.size));
}

s3ckpt_status search_role(struct key_search *search, const struct sts_role *role)
{
    struct sts_call sts = {.action = role->token_file ? "AssumeRoleWithWebIdentity" : "AssumeRole"};
    s3ckpt_status status = assume_role(search, role, &sts);
    buffer_free(&sts.token);
    buffer_free(&sts.form);
    buffer_free(&sts.headers);
    url_free(&sts.url);
    http_reply_free(&sts.reply);
    return status;
}
