#include "s3/put.h"

#include <string.h>

#include "s3/runtime.h"
#include "s3/text.h"

#define CRC_HEADER "x-amz-checksum-crc32c"

void put_describe_object(struct request *request, bool bulk)
{
    const s3ckpt_s3_options *options = &request->client->settings.options;
    fields_set(&request->headers, "content-type", "application/octet-stream");
    fields_set(&request->headers, "x-amz-storage-class", bulk ? options->storage_class : NULL);
    fields_set(&request->headers, "x-amz-server-side-encryption", options->encryption);
    fields_set(&request->headers, "x-amz-server-side-encryption-aws-kms-key-id", options->kms_key_id);
}

static enum fault accept_write(struct request *request)
{
    const char *sent = request->user, *etag = http_header(&request->reply, "etag");
    const char *echo = http_header(&request->reply, CRC_HEADER);
    if (!etag || !text_is_token(etag) || strlen(etag) > 256)
        return request_malformed(request, "the reply has no ETag, so it does not come from S3");
    if (sent && echo && *echo && strcmp(sent, echo) != 0) {
        request->flaw = "the store computed another checksum";
        return FAULT_CHECKSUM;
    }
    return FAULT_NONE;
}

s3ckpt_status body_md5(const struct s3_body *body, struct md5 *md5, s3ckpt_error *error)
{
    TRY(runtime_enter(error));
    bool ok = digest_md5(md5, body->spans, body->span_count);
    runtime_leave();
    return ok ? S3CKPT_OK
              : fail(error, S3CKPT_IO_ERROR, "this store needs MD5, which OpenSSL here does not offer");
}

/* `crc` and `md5` may each be NULL. */
static s3ckpt_status send_with(struct request *request, char *crc, const struct md5 *md5)
{
    request->accept = accept_write;
    request->user = crc;
    fields_set(&request->headers, CRC_HEADER, crc);
    fields_set(&request->headers, "content-md5", md5 ? md5->base64 : NULL);
    s3ckpt_status status = request_run(request);
    request->user = NULL;
    fields_set(&request->headers, CRC_HEADER, NULL);
    fields_set(&request->headers, "content-md5", NULL);
    return status;
}

static void switch_to_md5(struct s3_client *client, const char *reason)
{
    if (!atomic_exchange(&client->needs_md5, true))
        log_print(client->log, S3CKPT_LOG_INFO, "the store %s CRC32C checksums; sending MD5, which is slower",
                  reason);
}

static bool is_intact(const struct s3_body *body)
{
    uint32_t crc = 0;
    for (size_t i = 0; i < body->span_count; i++)
        crc = body->recompute(crc, body->spans[i].iov_base, body->spans[i].iov_len);
    return crc == body->crc32c;
}

/* Stores refuse CRC32C in too many ways to match, so see whether the request works without it. */
static s3ckpt_status send_without_crc(struct request *request, s3ckpt_status refusal, bool *with_crc)
{
    s3ckpt_error *error = request->call->error, first = error ? *error : (s3ckpt_error){0};
    struct md5 md5;
    TRY(body_md5(request->body, &md5, error));
    /* If the bytes have changed, the store was right, and this MD5 would vouch for the damage. */
    if (!is_intact(request->body))
        return refusal;
    s3ckpt_status status = send_with(request, NULL, &md5);
    /* An upload that began with CRCs may insist on them, which says nothing about the first failure. */
    if (status != S3CKPT_OK)
        return error && request_unsupported(request) ? error_copy(error, &first) : status;
    *with_crc = false;
    request->client->refuses_crc = true;
    switch_to_md5(request->client, "refuses");
    return S3CKPT_OK;
}

s3ckpt_status put_checked(struct request *request, bool *with_crc)
{
    struct s3_client *client = request->client;
    char crc[CRC32C_BASE64_SIZE];
    crc32c_base64(crc, request->body->crc32c);
    struct md5 md5;
    bool with_md5 = !*with_crc || client->needs_md5;
    if (with_md5)
        TRY(body_md5(request->body, &md5, request->call->error));
    s3ckpt_status status = send_with(request, *with_crc ? crc : NULL, with_md5 ? &md5 : NULL);

    if (status != S3CKPT_OK && *with_crc && request_refused_checksum(request))
        return send_without_crc(request, status, with_crc);

    /* Without TLS, nothing else guards bulk data on its way to a store that ignored the checksum. */
    if (status == S3CKPT_OK && !with_md5 && request->body->bulk && !client->settings.endpoint.tls &&
        !http_header(&request->reply, CRC_HEADER)) {
        switch_to_md5(client, "ignores");
        TRY(body_md5(request->body, &md5, request->call->error));
        if (!strcasestr(http_header(&request->reply, "etag"), md5.hex))
            return send_with(request, crc, &md5);
    }
    return status;
}

s3ckpt_status s3_put(struct s3_client *client, const char *key, const struct s3_body *body,
                     const struct call *call)
{
    struct request request = request_new(client, "PutObject", "s3:PutObject", "PUT", key, call);
    request.body = body;
    request.bulk = body->bulk;
    put_describe_object(&request, body->bulk);
    fields_set(&request.headers, LABEL_HEADER, body->label);
    s3ckpt_status status = put_checked(&request, &(bool){!client->refuses_crc});
    http_reply_free(&request.reply);
    return status;
}

s3ckpt_status s3_has_label(struct s3_client *client, const char *key, const char *label, bool *has,
                           const struct call *call)
{
    struct request request = request_new(client, "HeadObject", "s3:GetObject", "HEAD", key, call);
    s3ckpt_status status = request_run(&request);
    const char *found = status == S3CKPT_OK ? http_header(&request.reply, LABEL_HEADER) : NULL;
    *has = found && strcmp(found, label) == 0;
    bool refused = request.fault == FAULT_FINAL && request.reply.status / 100 == 4;
    http_reply_free(&request.reply);
    return refused ? S3CKPT_OK : status;
}
