/* This file lists objects, uploads and parts, and reads the bucket's versioning. */
#include <string.h>

#include "base/random.h"
#include "s3/request.h"
#include "s3/text.h"
#include "s3/xml.h"

enum { PAGE_LIMIT = 16 << 20, MOST_EMPTY_PAGES = 10000 };

struct paginator {
    struct request request;
    page_parser *parse;
    const char *next_parameter;
    s3_visitor *visit;
    void *user;
    struct page page;
};

/*
 * Stores disagree on URL-encoded listings, so one is asked for only when XML cannot carry a key. That shows
 * as a malformed reply, or as U+FFFD in the key's place.
 */
static enum fault accept_page(struct request *request)
{
    struct paginator *pages = request->user;
    const struct buffer *body = &request->reply.body;
    const char *flaw = pages->parse(&pages->page, request->prefix, body->data, body->size);
    size_t parameters = request->query.count;
    if (!request->key && (flaw || strstr(buffer_text(body), "\xef\xbf\xbd")))
        fields_set(&request->query, "encoding-type", "url");
    request->flaw = flaw;
    return request->query.count > parameters ? FAULT_CORRECTED : request_malformed(request, flaw);
}

static uint64_t position_of(const struct page *page)
{
    uint64_t hash = hash_bytes(HASH_START, page->next, strlen(page->next) + 1);
    return page->next_upload ? hash_bytes(hash, page->next_upload, strlen(page->next_upload)) : hash;
}

static s3ckpt_status walk(struct paginator *pages)
{
    struct request *request = &pages->request;
    request->limit = PAGE_LIMIT;
    request->accept = accept_page;
    request->user = pages;
    struct page page = {0}; /* The query borrows its strings. */
    uint64_t seen_position = 0, empty = 0;
    s3ckpt_status status;
    for (uint64_t number = 1; (status = request_run(request)) == S3CKPT_OK; number++) {
        page_free(&page);
        page = pages->page;
        pages->page = (struct page){0};
        for (size_t i = 0; i < page.items.count && status == S3CKPT_OK; i++)
            status = pages->visit(pages->user, &page.items.items[i], request->call->error);
        if (status != S3CKPT_OK || !page.truncated)
            break;
        empty = page.items.count ? 0 : empty + 1;
        if (position_of(&page) == seen_position || empty > MOST_EMPTY_PAGES) {
            request->fault = request_malformed(request, "the listing never ends");
            status = request_explain(request, 0);
            break;
        }
        /* Remembering the position at each power of two finds a cycle of any length. */
        if ((number & (number - 1)) == 0)
            seen_position = position_of(&page);
        fields_set(&request->query, "marker", page.by_marker ? page.next : NULL);
        fields_set(&request->query, pages->next_parameter, page.by_marker ? NULL : page.next);
        fields_set(&request->query, "upload-id-marker", page.next_upload);
        request->attempts = 0;
    }
    page_free(&page);
    page_free(&pages->page);
    http_reply_free(&request->reply);
    return status;
}

s3ckpt_status s3_list(struct s3_client *client, const char *prefix, bool shallow, s3_visitor *visit,
                      void *user, const struct call *call)
{
    struct paginator pages = {.request =
                                  request_new(client, "ListObjectsV2", "s3:ListBucket", "GET", NULL, call),
                              .parse = parse_objects,
                              .next_parameter = "continuation-token",
                              .visit = visit,
                              .user = user};
    pages.request.prefix = prefix;
    fields_set(&pages.request.query, "list-type", "2");
    fields_set(&pages.request.query, "prefix", prefix);
    fields_set(&pages.request.query, "delimiter", shallow ? "/" : NULL);
    return walk(&pages);
}

static struct paginator part_pages(struct s3_client *client, const char *key, const char *upload_id,
                                   s3_visitor *visit, void *user, const struct call *call)
{
    struct paginator pages = {
        .request = request_new(client, "ListParts", "s3:ListMultipartUploadParts", "GET", key, call),
        .parse = parse_parts,
        .next_parameter = "part-number-marker",
        .visit = visit,
        .user = user};
    fields_set(&pages.request.query, "uploadId", upload_id);
    return pages;
}

s3ckpt_status s3_list_parts(struct s3_client *client, const char *key, const char *upload_id,
                            s3_visitor *visit, void *user, const struct call *call)
{
    struct paginator pages = part_pages(client, key, upload_id, visit, user, call);
    return walk(&pages);
}

static s3ckpt_status note_part(void *user, const struct s3_item *part, s3ckpt_error *error)
{
    (void)error;
    int64_t *modified_ms = user;
    *modified_ms = MAX(*modified_ms, part->modified_ms);
    return S3CKPT_OK;
}

s3ckpt_status s3_date_upload(struct s3_client *client, const char *key, const char *upload_id,
                             int64_t *modified_ms, const struct call *call)
{
    struct paginator parts = part_pages(client, key, upload_id, note_part, modified_ms, call);
    s3ckpt_status status = walk(&parts);
    if (request_failed_with(&parts.request, "NoSuchUpload NoSuchKey"))
        return fail(call->error, S3CKPT_NOT_FOUND, "the upload of %s has ended", key);
    /* If listing parts is denied, the upload is dated by its start. */
    return parts.request.fault == FAULT_FINAL ? S3CKPT_OK : status;
}

struct upload_search {
    struct s3_client *client;
    const struct call *call;
    const char *prefix;
    s3_visitor *visit;
    void *user;
    bool whole_bucket;
    bool prefix_works; /* The store has listed an upload whose key is longer than the prefix. */
    bool visiting;     /* The failure came from visiting an upload, not from the listing. */
};

static s3ckpt_status see_upload(void *user, const struct s3_item *item, s3ckpt_error *error)
{
    struct upload_search *search = user;
    bool exact = strcmp(item->key, search->prefix) == 0;
    if (!text_starts(item->key, search->prefix) || (search->whole_bucket && exact))
        return S3CKPT_OK;
    search->prefix_works |= !exact;
    s3ckpt_status status = search->visit(search->user, item, error);
    search->visiting = status != S3CKPT_OK;
    return status;
}

static s3ckpt_status search_uploads(struct upload_search *search)
{
    struct paginator pages = {.request =
                                  request_new(search->client, "ListMultipartUploads",
                                              "s3:ListBucketMultipartUploads", "GET", NULL, search->call),
                              .parse = parse_uploads,
                              .next_parameter = "key-marker",
                              .visit = see_upload,
                              .user = search};
    pages.request.prefix = search->whole_bucket ? "" : search->prefix;
    fields_set(&pages.request.query, "uploads", "");
    fields_set(&pages.request.query, "prefix", *pages.request.prefix ? pages.request.prefix : NULL);
    s3ckpt_status status = walk(&pages);
    return search->whole_bucket && status == S3CKPT_DENIED && !search->visiting ? S3CKPT_OK : status;
}

s3ckpt_status s3_list_uploads(struct s3_client *client, const char *prefix, s3_visitor *visit, void *user,
                              const struct call *call)
{
    struct upload_search search = {
        .client = client, .call = call, .prefix = prefix, .visit = visit, .user = user};
    TRY(search_uploads(&search));
    /* MinIO takes the prefix for a whole key, and lists the rest only when there is no prefix. */
    search.whole_bucket = true;
    return search.prefix_works || !*prefix || !client->like_minio ? S3CKPT_OK : search_uploads(&search);
}

static enum fault accept_versioning(struct request *request)
{
    xmlNode *root = xml_parse(request->reply.body.data, request->reply.body.size, "VersioningConfiguration");
    const char *state = xml_text(root, "Status");
    /* A suspended bucket still keeps the versions that it took earlier. */
    *(bool *)request->user = state && text_among(state, "Enabled Suspended");
    enum fault fault = request_malformed(request, root ? NULL : XML_UNEXPECTED);
    xml_free(root);
    return fault;
}

s3ckpt_status s3_versioning(struct s3_client *client, bool *enabled, const struct call *call)
{
    *enabled = false;
    struct request request =
        request_new(client, "GetBucketVersioning", "s3:GetBucketVersioning", "GET", NULL, call);
    request.accept = accept_versioning;
    request.user = enabled;
    fields_set(&request.query, "versioning", "");
    s3ckpt_status status = request_finish(&request, "");
    if (status != S3CKPT_DENIED || !client->saw_versions)
        return status;
    /* Replies are only the second choice, since some stores name versions and keep none. */
    *enabled = true;
    return S3CKPT_OK;
}
