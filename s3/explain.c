/* This file chooses the message and status of a request that has failed for good. */
#include <errno.h>
#include <string.h>

#include "s3/request.h"
#include "s3/text.h"

static s3ckpt_status advise_on_transport(const struct request *request, const struct s3_facts *facts,
                                         s3ckpt_error *error)
{
    if (request->reply.outcome == HTTP_UNTRUSTED) {
        error_append(error, "If %s uses a private certificate authority, name its file in AWS_CA_BUNDLE.",
                     facts->endpoint);
        return S3CKPT_INVALID;
    }
    if (request->reply.outcome == HTTP_BAD_SETTING || request->reply.status == 407) {
        error_append(error, "Check the endpoint, %s, and HTTPS_PROXY, HTTP_PROXY and NO_PROXY.",
                     facts->endpoint);
        return S3CKPT_INVALID;
    }
    const struct s3_settings *settings = &request->client->settings;
    bool proxied = facts->tls ? settings->https_proxy : settings->http_proxy;
    if (facts->answered)
        error_append(error, "The store at %s kept failing; check its health and the network, then try again.",
                     facts->endpoint);
    else if (settings->endpoint.aws)
        error_append(error,
                     "The endpoint %s has never answered; set AWS_REGION to the bucket's region, or "
                     "AWS_ENDPOINT_URL for a store other than Amazon's%s.",
                     facts->endpoint, proxied ? ", and check HTTPS_PROXY and NO_PROXY" : "");
    else
        error_append(error,
                     "The endpoint %s has never answered; check that the store is running, and that "
                     "AWS_ENDPOINT_URL has the right scheme, host and port%s.",
                     facts->endpoint, proxied ? ", or that the proxy is meant for it (NO_PROXY)" : "");
    return S3CKPT_IO_ERROR;
}

static s3ckpt_status advise_on_denial(const struct request *request, const struct s3_facts *facts,
                                      s3ckpt_error *error)
{
    const char *source = facts->credentials;
    if (request->client->settings.options.anonymous)
        error_append(
            error, "The request was anonymous (--no-sign-request), so the bucket must allow %s to everyone.",
            request->permission);
    else if (request_failed_with(request, "SignatureDoesNotMatch"))
        error_append(error, "Check the secret access key from %s.", source);
    else if (request_failed_with(request, "InvalidAccessKeyId"))
        error_append(error, "The store at %s does not know the access key from %s; check both.",
                     facts->endpoint, source);
    else if (request->fault == FAULT_CREDENTIALS || request->fault == FAULT_CORRECTED)
        error_append(error,
                     "The session token from %s has expired or is wrong; renew it, or use a source that "
                     "refreshes itself, such as a role or credential_process.",
                     source);
    else if (request_failed_with(request, "RequestTimeTooSkewed"))
        error_append(error, "Set this machine's clock.");
    else
        error_append(error, "The credentials from %s must be valid and allow %s here%s%s.", source,
                     request->permission,
                     strcmp(request->permission, "s3:GetObject") == 0
                         ? "; without s3:ListBucket, a missing key is denied too"
                         : "",
                     request->client->settings.options.kms_key_id
                         ? ", and kms:GenerateDataKey and kms:Decrypt on the KMS key"
                         : "");
    return S3CKPT_DENIED;
}

/* Ceph reports a quota with 403, and Garage even with the code AccessDenied. */
static bool found_no_room(const struct request *request)
{
    return request->reply.status == 507 ||
           request_failed_with(request, "QuotaExceeded XMinioAdminBucketQuotaExceeded XMinioStorageFull "
                                        "InsufficientCapacity") ||
           (request->reply.status == 403 && strstr(request->error_reply.message, "quota is reached"));
}

static s3ckpt_status advise(const struct request *request, const struct s3_facts *facts, s3ckpt_error *error)
{
    int status = request->reply.status;
    const s3ckpt_s3_options *options = &request->client->settings.options;
    bool reads = request->key && !request->query.count && text_among(request->method, "GET HEAD");
    if (reads && request_failed_with(request, "NoSuchKey")) {
        error_append(error, "There is no such object.");
        return S3CKPT_NOT_FOUND;
    }
    if (reads && status == 416) {
        error_append(error, "The object is shorter than it should be.");
        return S3CKPT_DAMAGED;
    }
    if (found_no_room(request)) {
        error_append(error, "The store is full, or over its quota; free some space with `s3ckpt prune` or "
                            "`s3ckpt rm`, or keep fewer checkpoints.");
        error->system_error = status == 507 ? ENOSPC : EDQUOT;
        return S3CKPT_IO_ERROR;
    }
    if (!status || status == 407 || request->fault == FAULT_TRANSIENT)
        return advise_on_transport(request, facts, error);
    if (request_failed_with(request, "InvalidObjectState")) {
        error_append(error, "The object is archived; have the store restore it first.");
    } else if (status == 401 || status == 403 || request->fault == FAULT_CREDENTIALS ||
               request_failed_with(request, "AccessDenied ExpiredToken")) {
        return advise_on_denial(request, facts, error);
    } else if (request_failed_with(request, "NoSuchBucket InvalidBucketName")) {
        error_append(error,
                     "There is no bucket \"%s\" at %s; create it, or check its name and AWS_ENDPOINT_URL.",
                     request->client->bucket, facts->endpoint);
    } else if (request->fault == FAULT_SLOW_DOWN) {
        error_append(error,
                     "The store kept asking for fewer requests; use larger parts or fewer connections.");
    } else if (request->fault == FAULT_CHECKSUM) {
        error_append(error,
                     "The bytes never matched their checksum: %s, or the network or the store corrupts them.",
                     request->body ? "they changed while being saved" : "the object is damaged");
        return request->body ? S3CKPT_IO_ERROR : S3CKPT_DAMAGED;
    } else if (request_failed_with(request, "NoSuchUpload")) {
        error_append(error, "Something aborted the upload; check the bucket's lifecycle rules, and the grace "
                            "period of any pruning job.");
    } else if (!facts->tls && !*request->error_reply.code &&
               strstr(buffer_text(&request->reply.body), "HTTPS")) {
        error_append(error, "The server at %s speaks TLS; start the endpoint with https://.",
                     facts->endpoint);
    } else if (status / 100 == 3 || request_failed_with(request, "AuthorizationHeaderMalformed")) {
        error_append(error,
                     "Redirects are not followed; set AWS_REGION (now %s) and AWS_ENDPOINT_URL (now %s) to "
                     "the bucket's own.",
                     facts->region, facts->endpoint);
    } else if ((options->storage_class || options->encryption) && text_among(request->method, "PUT POST") &&
               status >= 400) {
        error_append(error,
                     "Check that the store supports the storage class and encryption that were asked for.");
        return S3CKPT_INVALID;
    } else {
        error_append(error, "Check that %s is the store's S3 endpoint; `s3ckpt doctor` tests it.",
                     facts->endpoint);
    }
    return S3CKPT_IO_ERROR;
}

s3ckpt_status request_explain(const struct request *request, double seconds)
{
    const struct http_reply *reply = &request->reply;
    const struct error_reply *error_reply = &request->error_reply;
    const char *subject = request_subject(request);
    s3ckpt_error error;
    error_set(&error, S3CKPT_IO_ERROR, "%s", request->operation);
    if (request->part)
        error_append(&error, " %u", request->part);
    error_append(&error, " of s3://%s/%s: ", request->client->bucket, subject);
    if (*error_reply->code || reply->status >= 300)
        error_append(&error, "%d%s%s%s%s", reply->status, *error_reply->code ? " " : "", error_reply->code,
                     *error_reply->message ? ": " : "", error_reply->message);
    else
        error_append(&error, "%s", request->flaw ? request->flaw : reply->problem);
    if (text_ends(error.message, "."))
        error.message[strlen(error.message) - 1] = '\0';
    if (*error_reply->request_id)
        error_append(&error, " (request %s)", error_reply->request_id);
    if (request->attempts > 1 && request->fault != FAULT_FINAL)
        error_append(&error, ", after %u attempts in %.0f s", request->attempts, seconds);
    error_append(&error, ". ");

    struct s3_facts facts;
    s3_describe(request->client, &facts);
    error.status = advise(request, &facts, &error);
    error.http_status = reply->status;
    text_print(error.operation, sizeof error.operation, "%s", request->operation);
    text_print(error.s3_code, sizeof error.s3_code, "%s", error_reply->code);
    text_print(error.request_id, sizeof error.request_id, "%s", error_reply->request_id);
    text_print(error.key, sizeof error.key, "%s", subject);
    return error_copy(request->call->error, &error);
}
