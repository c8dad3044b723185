/* Every step of a multipart upload may take effect although its reply is lost. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "s3/put.h"
#include "s3/text.h"
#include "s3/xml.h"

static const double CLEANUP_SECONDS = 3;
enum { LABEL_DIGITS = 24, COMPLETE_REPLY_LIMIT = 1 << 20, CHECKS_IN_DOUBT = 6 };

struct uploaded_part {
    char *etag; /* It is NULL until the part is stored. */
    uint64_t size;
    uint32_t crc32c;
    bool with_crc;
    bool in_doubt; /* An attempt that was given up on may have landed after the one that succeeded. */
};

struct s3_upload {
    struct s3_client *client;
    char key[S3_MAX_KEY + 1];
    char label[LABEL_DIGITS + 1];
    char *id;
    bool with_crc;
    bool may_have_duplicates; /* A Create whose reply was lost may have opened another upload. */
    bool stays;               /* The upload is completed, or may be resumed, so it must not be aborted. */

    pthread_mutex_t lock; /* It guards `parts`. */
    ARRAY(struct uploaded_part) parts;
};

static struct request upload_request(struct s3_upload *upload, const char *operation, const char *method,
                                     const struct call *call)
{
    struct request request =
        request_new(upload->client, operation, "s3:PutObject", method, upload->key, call);
    request.user = upload;
    fields_set(&request.query, "uploadId", upload->id);
    return request;
}

static enum fault accept_creation(struct request *request)
{
    struct s3_upload *upload = request->user;
    xmlNode *root =
        xml_parse(request->reply.body.data, request->reply.body.size, "InitiateMultipartUploadResult");
    const char *id = xml_text(root, "UploadId");
    bool found = id && *id;
    if (found && !(upload->id = strdup(id)))
        request->final_status = fail_memory(request->call->error);
    xml_free(root);
    return request_malformed(request, found ? NULL : XML_UNEXPECTED);
}

static s3ckpt_status create(struct s3_upload *upload, const struct call *call)
{
    struct request request = upload_request(upload, "CreateMultipartUpload", "POST", call);
    request.accept = accept_creation;
    request.repeatable = true;
    put_describe_object(&request, true);
    fields_set(&request.query, "uploads", "");
    fields_set(&request.headers, LABEL_HEADER, upload->label);
    fields_set(&request.headers, "x-amz-checksum-algorithm", upload->with_crc ? "CRC32C" : NULL);
    s3ckpt_status status = request_run(&request);
    if (upload->with_crc && request_refused_checksum(&request)) {
        upload->with_crc = false;
        fields_set(&request.headers, "x-amz-checksum-algorithm", NULL);
        status = request_run(&request);
    }
    upload->may_have_duplicates = request.in_doubt;
    http_reply_free(&request.reply);
    return status;
}

static s3ckpt_status new_upload(struct s3_client *client, const char *key, struct s3_upload **upload,
                                s3ckpt_error *error)
{
    *upload = NULL;
    if (strlen(key) > S3_MAX_KEY)
        return fail(error, S3CKPT_INVALID, "the key %s is too long", key);
    if (!(*upload = calloc(1, sizeof **upload)))
        return fail_memory(error);
    (*upload)->client = client;
    (*upload)->with_crc = !client->refuses_crc;
    text_print((*upload)->key, sizeof(*upload)->key, "%s", key);
    return S3CKPT_OK;
}

static s3ckpt_status end_if_failed(struct s3_upload **upload, s3ckpt_status status)
{
    if (status != S3CKPT_OK) {
        s3_upload_end(*upload);
        *upload = NULL;
    }
    return status;
}

s3ckpt_status s3_upload_begin(struct s3_client *client, const char *key, struct s3_upload **upload,
                              const struct call *call)
{
    TRY(new_upload(client, key, upload, call->error));
    s3ckpt_status status = random_hex((*upload)->label, LABEL_DIGITS, call->error);
    return end_if_failed(upload, status ? status : create(*upload, call));
}

static bool record_part(struct s3_upload *upload, uint32_t number, struct uploaded_part part)
{
    pthread_mutex_lock(&upload->lock);
    bool ok = part.etag != NULL;
    while (ok && upload->parts.count < number)
        ok = array_push(&upload->parts, (struct uploaded_part){0});
    free(ok ? upload->parts.items[number - 1].etag : part.etag);
    if (ok)
        upload->parts.items[number - 1] = part;
    pthread_mutex_unlock(&upload->lock);
    return ok;
}

/* An earlier process may have been killed while it sent a second copy, so every listed part is in doubt. */
static s3ckpt_status adopt_part(void *user, const struct s3_item *listed, s3ckpt_error *error)
{
    if (!listed->etag || listed->part < 1 || listed->part > S3_MAX_PARTS)
        return S3CKPT_OK;
    struct uploaded_part part = {.etag = strdup(listed->etag),
                                 .size = listed->size,
                                 .crc32c = listed->crc32c,
                                 .with_crc = listed->with_crc,
                                 .in_doubt = true};
    return record_part(user, (uint32_t)listed->part, part) ? S3CKPT_OK : fail_memory(error);
}

static s3ckpt_status resume(struct s3_upload *upload, struct buffer *id, const struct call *call)
{
    if (id->size) {
        s3ckpt_error error;
        if (s3_list_parts(upload->client, upload->key, id->data, adopt_part, upload,
                          &(struct call){call->cancel, call->traffic, &error}) == S3CKPT_OK)
            return (upload->id = strdup(id->data)) ? S3CKPT_OK : fail_memory(call->error);
        /* A refusal means that the upload is gone, or that its parts may not be listed. */
        if (error.http_status / 100 != 4 || error.http_status == 429 || upload->parts.count)
            return error_copy(call->error, &error);
    }
    TRY(create(upload, call));
    buffer_truncate(id, 0);
    buffer_print(id, "%s", upload->id);
    return id->failed ? fail_memory(call->error) : S3CKPT_OK;
}

s3ckpt_status s3_upload_resume(struct s3_client *client, const char *key, const char *label, bool copied,
                               struct buffer *id, struct s3_upload **upload, const struct call *call)
{
    TRY(new_upload(client, key, upload, call->error));
    text_print((*upload)->label, sizeof(*upload)->label, "%s", label);
    (*upload)->with_crc &= !copied;
    TRY(end_if_failed(upload, resume(*upload, id, call)));
    (*upload)->stays = true;
    return S3CKPT_OK;
}

bool s3_upload_has_part(struct s3_upload *upload, uint32_t number, uint64_t size)
{
    pthread_mutex_lock(&upload->lock);
    const struct uploaded_part *part =
        number - 1 < upload->parts.count ? &upload->parts.items[number - 1] : NULL;
    bool has = part && part->etag && part->size == size;
    pthread_mutex_unlock(&upload->lock);
    return has;
}

enum { PART_DIGITS = 16 };

/* The request borrows `digits`. */
static s3ckpt_status set_part(struct request *request, uint32_t number, char digits[PART_DIGITS])
{
    if (number < 1 || number > S3_MAX_PARTS)
        return fail(request->call->error, S3CKPT_INVALID, "%s cannot have a part %u; use larger parts",
                    request->key, number);
    text_print(digits, PART_DIGITS, "%u", number);
    request->part = number;
    fields_set(&request->query, "partNumber", digits);
    return S3CKPT_OK;
}

s3ckpt_status s3_upload_part(struct s3_upload *upload, uint32_t number, const struct s3_body *body,
                             const struct call *call)
{
    char digits[PART_DIGITS];
    struct s3_body bulk = *body;
    bulk.bulk = true;
    struct request request = upload_request(upload, "UploadPart", "PUT", call);
    request.body = &bulk;
    request.bulk = true;
    TRY(set_part(&request, number, digits));
    struct uploaded_part part = {.size = body->size,
                                 .crc32c = body->crc32c,
                                 .with_crc = upload->with_crc && !upload->client->refuses_crc};
    s3ckpt_status status = put_checked(&request, &part.with_crc);
    if (status == S3CKPT_OK) {
        part.in_doubt = request.in_doubt;
        part.etag = strdup(http_header(&request.reply, "etag"));
        if (!record_part(upload, number, part))
            status = fail_memory(call->error);
    }
    http_reply_free(&request.reply);
    return status;
}

bool s3_shares_endpoint(const struct s3_client *client, const struct s3_client *other)
{
    const struct endpoint *a = &client->settings.endpoint, *b = &other->settings.endpoint;
    return a->aws == b->aws && strcmp(a->host, b->host) == 0 && strcmp(a->path, b->path) == 0;
}

/* A store that ignores the copy's headers stores an empty part, and sends no such document. */
static enum fault accept_copy(struct request *request)
{
    xmlNode *root = xml_parse(request->reply.body.data, request->reply.body.size, "CopyPartResult");
    const char *etag = xml_text(root, "ETag");
    bool found = etag && text_is_token(etag);
    if (found)
        *(char **)request->user = strdup(etag);
    xml_free(root);
    return request_malformed(request, found ? NULL : XML_UNEXPECTED);
}

s3ckpt_status s3_upload_copy(struct s3_upload *upload, uint32_t number, const struct s3_client *source,
                             const char *key, uint64_t offset, uint64_t size, const struct call *call)
{
    char digits[PART_DIGITS], range[64];
    struct uploaded_part part = {.size = size};
    struct request request = upload_request(upload, "UploadPartCopy", "PUT", call);
    request.body = &(struct s3_body){0};
    request.slow_reply = true;
    request.accept = accept_copy;
    request.user = (void *)&part.etag;
    TRY(set_part(&request, number, digits));
    SCOPED(buffer_free) struct buffer path = {0};
    buffer_print(&path, "/%s/", source->bucket);
    url_encode(&path, key, true);
    if (path.failed)
        return fail_memory(call->error);
    text_print(range, sizeof range, "bytes=%" PRIu64 "-%" PRIu64, offset, offset + size - 1);
    fields_set(&request.headers, "x-amz-copy-source", path.data);
    fields_set(&request.headers, "x-amz-copy-source-range", range);
    TRY(request_finish(&request, ""));
    part.in_doubt = request.in_doubt;
    return record_part(upload, number, part) ? S3CKPT_OK : fail_memory(call->error);
}

static void write_parts(const struct s3_upload *upload, bool with_crc, struct buffer *document)
{
    buffer_print(document, "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">");
    for (size_t i = 0; i < upload->parts.count; i++) {
        char crc[CRC32C_BASE64_SIZE];
        crc32c_base64(crc, upload->parts.items[i].crc32c);
        buffer_print(document, "<Part><PartNumber>%zu</PartNumber>", i + 1);
        xml_write(document, "ETag", upload->parts.items[i].etag);
        if (with_crc)
            xml_write(document, "ChecksumCRC32C", crc);
        buffer_print(document, "</Part>");
    }
    buffer_print(document, "</CompleteMultipartUpload>");
}

static enum fault accept_completion(struct request *request)
{
    xmlNode *root =
        xml_parse(request->reply.body.data, request->reply.body.size, "CompleteMultipartUploadResult");
    enum fault fault = request_malformed(request, root ? NULL : XML_UNEXPECTED);
    xml_free(root);
    return fault;
}

static s3ckpt_status send_parts(struct request *request, bool with_crc)
{
    struct buffer document = {0};
    write_parts(request->user, with_crc, &document);
    request->body = &(struct s3_body){
        .spans = &(struct iovec){document.data, document.size}, .span_count = 1, .size = document.size};
    s3ckpt_status status = document.failed ? fail_memory(request->call->error) : request_run(request);
    request->body = NULL;
    buffer_free(&document);
    return status;
}

/* A late copy of a part has the same bytes, but an encrypting store gives it another ETag. */
static s3ckpt_status adopt_etag(void *user, const struct s3_item *listed, s3ckpt_error *error)
{
    struct s3_upload *upload = user;
    if (!listed->etag || listed->part < 1 || listed->part > upload->parts.count)
        return S3CKPT_OK;
    struct uploaded_part part = upload->parts.items[listed->part - 1];
    if (!part.in_doubt)
        return S3CKPT_OK;
    part.etag = strdup(listed->etag);
    return record_part(upload, (uint32_t)listed->part, part) ? S3CKPT_OK : fail_memory(error);
}

/* Returns true if the key holds this upload's object. Checking again lets a slow Complete finish. */
static bool object_exists(struct s3_upload *upload, uint64_t size, int checks, const struct call *call)
{
    struct call quiet = {.cancel = call->cancel, .traffic = call->traffic};
    bool exists = false;
    for (int check = 0; check < checks && !exists; check++) {
        if (check && cancel_sleep(call->cancel, 0.05 * (1 << check), NULL) != S3CKPT_OK)
            break;
        struct request request = upload_request(upload, "HeadObject", "HEAD", &quiet);
        request.query.count = 0;
        if (request_run(&request) == S3CKPT_OK) {
            const char *label = http_header(&request.reply, LABEL_HEADER);
            uint64_t length;
            exists = label && strcmp(label, upload->label) == 0 &&
                     text_number(http_header(&request.reply, "content-length"), &length) && length == size;
        } else if (request.reply.status != 404) {
            checks = 0;
        }
        http_reply_free(&request.reply);
    }
    return exists;
}

s3ckpt_status s3_upload_complete(struct s3_upload *upload, const struct call *call)
{
    uint64_t size = 0;
    bool with_crc = true, parts_in_doubt = false;
    for (size_t i = 0; i < MAX(upload->parts.count, 1); i++) {
        if (i == upload->parts.count || !upload->parts.items[i].etag)
            return fail(call->error, S3CKPT_INVALID, "part %zu of %s was never stored", i + 1, upload->key);
        size += upload->parts.items[i].size;
        with_crc &= upload->parts.items[i].with_crc;
        parts_in_doubt |= upload->parts.items[i].in_doubt;
    }
    struct request request = upload_request(upload, "CompleteMultipartUpload", "POST", call);
    request.slow_reply = true;
    request.limit = COMPLETE_REPLY_LIMIT;
    request.accept = accept_completion;
    fields_set(&request.headers, "content-type", "application/xml");
    s3ckpt_status status = send_parts(&request, with_crc);
    struct call quiet = {.cancel = call->cancel, .traffic = call->traffic};
    if (parts_in_doubt && request_failed_with(&request, "InvalidPart") &&
        s3_list_parts(upload->client, upload->key, upload->id, adopt_etag, upload, &quiet) == S3CKPT_OK)
        status = send_parts(&request, with_crc);
    if (with_crc && (request_refused_checksum(&request) || request_failed_with(&request, "InvalidPart")))
        status = send_parts(&request, false);
    if ((request.fault == FAULT_FINAL || request.fault == FAULT_MALFORMED) &&
        (request.in_doubt || request_failed_with(&request, "NoSuchUpload"))) {
        if (object_exists(upload, size, request.in_doubt ? CHECKS_IN_DOUBT : 1, call))
            status = S3CKPT_OK;
    }
    upload->stays |= status == S3CKPT_OK;
    http_reply_free(&request.reply);
    return status;
}

s3ckpt_status s3_abort(struct s3_client *client, const char *key, const char *upload_id,
                       const struct call *call)
{
    /* Without an id, this request would delete the object. */
    if (!upload_id || !*upload_id)
        return fail(call->error, S3CKPT_INVALID, "cannot abort an upload of %s without its id", key);
    struct request request =
        request_new(client, "AbortMultipartUpload", "s3:AbortMultipartUpload", "DELETE", key, call);
    fields_set(&request.query, "uploadId", upload_id);
    return request_finish(&request, "NoSuchUpload NoSuchKey");
}

struct upload_cleanup {
    struct s3_upload *upload;
    struct call call;
};

static s3ckpt_status abort_duplicate(void *user, const struct s3_item *item, s3ckpt_error *error)
{
    (void)error;
    struct upload_cleanup *cleanup = user;
    const char *own = cleanup->upload->id;
    return strcmp(item->key, cleanup->upload->key) == 0 && !(own && strcmp(item->upload_id, own) == 0)
               ? s3_abort(cleanup->upload->client, item->key, item->upload_id, &cleanup->call)
               : S3CKPT_OK;
}

void s3_upload_end(struct s3_upload *upload)
{
    if (!upload || upload->client->process != getpid())
        return;
    s3ckpt_error error;
    struct cancel cancel = {.deadline = clock_now() + CLEANUP_SECONDS};
    struct upload_cleanup cleanup = {upload, {.cancel = &cancel, .error = &error}};
    s3ckpt_status status = S3CKPT_OK;
    if (upload->id && !upload->stays)
        status = s3_abort(upload->client, upload->key, upload->id, &cleanup.call);
    if (status == S3CKPT_OK && upload->may_have_duplicates && upload->client->answered)
        status = s3_list_uploads(upload->client, upload->key, abort_duplicate, &cleanup, &cleanup.call);
    if (status != S3CKPT_OK)
        log_print(upload->client->log, S3CKPT_LOG_INFO, "an upload of %s may be left open: %s", upload->key,
                  error.message);
    for (size_t i = 0; i < upload->parts.count; i++)
        free(upload->parts.items[i].etag);
    free(upload->parts.items);
    free(upload->id);
    free(upload);
}
