/* After a failure, a ranged read resumes where it stopped, and a whole read starts again. */
#include <inttypes.h>
#include <string.h>

#include "s3/request.h"
#include "s3/text.h"

static const char NOT_AN_OBJECT[] = "the reply has no ETag, so it does not come from S3";

/* Fails the read without a retry. It returns false, for a receiver to pass on. */
static bool refuse(struct request *request, s3ckpt_status status, const char *reason)
{
    s3ckpt_error *error = request->call->error;
    request->final_status =
        fail(error, status, "s3://%s/%s %s", request->client->bucket, request->key, reason);
    if (error) {
        text_print(error->operation, sizeof error->operation, "%s", request->operation);
        text_print(error->key, sizeof error->key, "%s", request->key);
    }
    return false;
}

static bool content_length(const struct http_reply *reply, uint64_t *length)
{
    const char *rest = text_number(http_header(reply, "content-length"), length);
    return rest && !*rest;
}

struct range_read {
    uint64_t next, end; /* The sink has yet to get this range. */
    s3_sink *sink;
    void *user;
    char etag[264]; /* It identifies the object that the sink has had bytes of. */

    /* Each attempt resets these. */
    char header[64];
    bool opened;
    uint64_t skip;
};

static void prepare_range(struct request *request)
{
    struct range_read *read = request->user;
    read->opened = false;
    read->skip = 0;
    text_print(read->header, sizeof read->header, "bytes=%" PRIu64 "-%" PRIu64,
               MIN(read->next, read->end - 1), read->end - 1);
    fields_set(&request->headers, "range", read->header);
}

/* Checks the reply's headers, before any of its body reaches the sink. */
static bool open_range(struct request *request)
{
    struct range_read *read = request->user;
    const struct http_reply *reply = &request->reply;
    const char *etag = http_header(reply, "etag");
    uint64_t length, first = MIN(read->next, read->end - 1);
    bool sized = content_length(reply, &length);
    struct content_range range = {0};
    if (reply->status == 206) {
        if (!parse_content_range(&range, http_header(reply, "content-range")) || range.first != first ||
            range.last >= read->end || (sized && length != range.last - range.first + 1))
            request->flaw = "the reply holds another range than was asked for";
    } else if (reply->status == 200 && sized && etag && !http_header(reply, "content-range")) {
        range.total = length; /* The store ignored the range. */
    } else {
        request->flaw = etag ? "the reply does not say which bytes it holds" : NOT_AN_OBJECT;
    }
    if (request->flaw)
        return false;
    if (range.total < read->end) {
        char reason[128];
        text_print(reason, sizeof reason, "has %" PRIu64 " bytes, but should have at least %" PRIu64,
                   range.total, read->end);
        return refuse(request, S3CKPT_DAMAGED, reason);
    }
    if (*read->etag && etag && strncmp(read->etag, etag, sizeof read->etag - 1) != 0)
        return refuse(request, S3CKPT_IO_ERROR, "was replaced while it was being read; try again");
    if (etag)
        text_print(read->etag, sizeof read->etag, "%s", etag);
    read->skip = read->next - range.first;
    read->opened = true;
    return true;
}

static bool receive_range(void *user, const char *data, size_t size)
{
    struct request *request = user;
    struct range_read *read = request->user;
    if (!read->opened && !open_range(request))
        return false;
    size_t skipped = (size_t)MIN(read->skip, size);
    size_t taken = (size_t)MIN(read->end - read->next, size - skipped);
    read->skip -= skipped;
    if (taken) {
        request->final_status = read->sink(read->user, data + skipped, taken, request->call->error);
        request->progressed = true;
        read->next += taken;
    }
    return request->final_status == S3CKPT_OK && skipped + taken == size;
}

static enum fault accept_range(struct request *request)
{
    const struct range_read *read = request->user;
    if (request->flaw || (!read->opened && !open_range(request)))
        return FAULT_MALFORMED;
    return request_malformed(request, read->next == read->end ? NULL : "the reply ended early");
}

s3ckpt_status s3_get(struct s3_client *client, const char *key, uint64_t offset, uint64_t size, s3_sink *sink,
                     void *user, const struct call *call)
{
    struct range_read read = {.next = offset, .sink = sink, .user = user};
    if (!size || !checked_add(offset, size, &read.end) || read.end > INT64_MAX)
        return fail(call->error, S3CKPT_INVALID, "no object has %" PRIu64 " bytes at offset %" PRIu64, size,
                    offset);
    struct request request = request_new(client, "GetObject", "s3:GetObject", "GET", key, call);
    request.bulk = true;
    request.prepare = prepare_range;
    request.receive = receive_range;
    request.accept = accept_range;
    request.user = &read;
    return request_finish(&request, "");
}

struct whole_read {
    struct buffer *content;
    size_t limit;
    s3_crc32c *crc32c;
};

static void prepare_whole(struct request *request)
{
    buffer_truncate(((struct whole_read *)request->user)->content, 0);
}

static bool receive_whole(void *user, const char *data, size_t size)
{
    struct request *request = user;
    struct whole_read *read = request->user;
    if (!http_header(&request->reply, "etag"))
        return false;
    if (size > read->limit - read->content->size) {
        char reason[128];
        text_print(reason, sizeof reason, "is larger than the %zu bytes that it may have", read->limit);
        return refuse(request, S3CKPT_DAMAGED, reason);
    }
    buffer_append(read->content, data, size);
    if (read->content->failed)
        request->final_status = fail_memory(request->call->error);
    return !read->content->failed;
}

static enum fault accept_whole(struct request *request)
{
    const struct whole_read *read = request->user;
    const struct http_reply *reply = &request->reply;
    const char *etag = http_header(reply, "etag"), *stored = http_header(reply, "x-amz-checksum-crc32c");
    if (!etag)
        return request_malformed(request, NOT_AN_OBJECT);
    /* This is how SeaweedFS answers for a folder. */
    if (strcmp(etag, "\"\"") == 0 && !read->content->size) {
        refuse(request, S3CKPT_NOT_FOUND, "is a folder, not an object");
        return FAULT_FINAL;
    }
    if (reply->status != 200 ||
        (!content_length(reply, &(uint64_t){0}) && !http_header(reply, "transfer-encoding")))
        return request_malformed(request, "the reply does not show that it holds the whole object");
    /* A multipart object, whose ETag has a dash, has a checksum of its parts' checksums. */
    if (!stored || strlen(stored) != CRC32C_BASE64_SIZE - 1 || strchr(etag, '-'))
        return FAULT_NONE;
    char computed[CRC32C_BASE64_SIZE];
    crc32c_base64(computed, read->crc32c(0, buffer_text(read->content), read->content->size));
    if (strcmp(stored, computed) == 0)
        return FAULT_NONE;
    request->flaw = "the object differs from its checksum";
    return FAULT_CHECKSUM;
}

s3ckpt_status s3_load(struct s3_client *client, const char *key, size_t limit, s3_crc32c *crc32c,
                      struct buffer *content, const struct call *call)
{
    struct request request = request_new(client, "GetObject", "s3:GetObject", "GET", key, call);
    request.prepare = prepare_whole;
    request.receive = receive_whole;
    request.accept = accept_whole;
    request.user = &(struct whole_read){.content = content, .limit = limit, .crc32c = crc32c};
    bool with_crc = !client->refuses_crc && !client->settings.no_crc_on_reads;
    fields_set(&request.headers, "x-amz-checksum-mode", with_crc ? "ENABLED" : NULL);
    s3ckpt_status status = request_run(&request);
    if (status != S3CKPT_OK && with_crc && request_refused_checksum(&request)) {
        fields_set(&request.headers, "x-amz-checksum-mode", NULL);
        status = request_run(&request);
    }
    http_reply_free(&request.reply);
    return status;
}
