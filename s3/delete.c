/* Keys are deleted in batches, and one by one where a batch fails. */
#include <string.h>

#include <libxml/xmlstring.h>

#include "s3/put.h"
#include "s3/text.h"
#include "s3/xml.h"

enum { BATCH = 1000, REPLY_LIMIT = 8 << 20 };

static s3ckpt_status delete_one(struct s3_client *client, const char *key, const struct call *call)
{
    struct request request = request_new(client, "DeleteObject", "s3:DeleteObject", "DELETE", key, call);
    return request_finish(&request, "NoSuchKey");
}

static bool fits_xml(const char *key)
{
    return !text_has_control(key) && xmlCheckUTF8((const unsigned char *)key);
}

static enum fault accept_result(struct request *request)
{
    const struct buffer *body = &request->reply.body;
    return request_malformed(request, parse_undeleted(request->user, "", body->data, body->size));
}

/* Sets *refused, and succeeds, if the store will not take this batch. */
static s3ckpt_status send_batch(struct s3_client *client, const char *first_key,
                                const struct buffer *document, struct page *undeleted, bool *refused,
                                const struct call *call)
{
    struct s3_body body = {
        .spans = &(struct iovec){document->data, document->size}, .span_count = 1, .size = document->size};
    struct md5 md5;
    *refused = body_md5(&body, &md5, NULL) != S3CKPT_OK; /* FIPS mode has no MD5. */
    if (*refused)
        return S3CKPT_OK;
    struct request request = request_new(client, "DeleteObjects", "s3:DeleteObject", "POST", NULL, call);
    request.prefix = first_key;
    request.body = &body;
    request.slow_reply = true;
    request.limit = REPLY_LIMIT;
    request.accept = accept_result;
    request.user = undeleted;
    fields_set(&request.query, "delete", "");
    fields_set(&request.headers, "content-md5", md5.base64);
    fields_set(&request.headers, "content-type", "application/xml");
    s3ckpt_status status = request_run(&request);
    *refused = request.fault == FAULT_FINAL && request.reply.status;
    if (request_unsupported(&request))
        client->refuses_batch_delete = true;
    http_reply_free(&request.reply);
    return *refused ? S3CKPT_OK : status;
}

static bool holds(const char *const *keys, size_t count, const char *key)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(keys[i], key) == 0)
            return true;
    return false;
}

static s3ckpt_status delete_batch(struct s3_client *client, const char *const *keys, size_t count,
                                  const struct call *call)
{
    SCOPED(buffer_free) struct buffer document = {0};
    SCOPED(page_free) struct page undeleted = {0};
    bool singly = count == 1 || client->refuses_batch_delete;
    buffer_print(&document, "<Delete xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Quiet>true</Quiet>");
    for (size_t i = 0; i < count && !singly; i++) {
        singly = !fits_xml(keys[i]);
        buffer_print(&document, "<Object>");
        xml_write(&document, "Key", keys[i]);
        buffer_print(&document, "</Object>");
    }
    buffer_print(&document, "</Delete>");
    if (document.failed)
        return fail_memory(call->error);
    if (!singly)
        TRY(send_batch(client, keys[0], &document, &undeleted, &singly, call));

    /*
     * A reply must never choose what is deleted. If it names a foreign key, all of ours are deleted singly.
     */
    for (size_t i = 0; i < undeleted.items.count && !singly; i++) {
        const char *key = undeleted.items.items[i].key;
        singly = !holds(keys, count, key);
        if (!singly)
            TRY(delete_one(client, key, call));
    }
    for (size_t i = 0; i < count && singly; i++)
        TRY(delete_one(client, keys[i], call));
    return S3CKPT_OK;
}

s3ckpt_status s3_delete(struct s3_client *client, const char *const *keys, size_t count,
                        const struct call *call)
{
    for (size_t done = 0; done < count; done += BATCH)
        TRY(delete_batch(client, keys + done, MIN(count - done, BATCH), call));
    return S3CKPT_OK;
}
