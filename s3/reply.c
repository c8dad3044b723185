#include "s3/reply.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "s3/sign.h"
#include "s3/text.h"
#include "s3/xml.h"

static const char NO_MEMORY[] = "there was no memory to read the reply";

bool parse_error_reply(struct error_reply *error_reply, const char *data, size_t size)
{
    *error_reply = (struct error_reply){0};
    if (!size || !memmem(data, size, "<Error", strlen("<Error")))
        return false;
    xmlNode *root = xml_parse(data, size, "Error");
    const xmlNode *error = root;
    if (!root) {
        root = xml_parse(data, size, "ErrorResponse"); /* STS wraps its errors in this. */
        error = xml_child(root, "Error");
    }
    text_copy_clean(error_reply->code, sizeof error_reply->code, xml_text(error, "Code"));
    text_copy_clean(error_reply->message, sizeof error_reply->message, xml_text(error, "Message"));
    text_copy_clean(error_reply->request_id, sizeof error_reply->request_id, xml_text(root, "RequestId"));
    text_copy_clean(error_reply->region, sizeof error_reply->region, xml_text(error, "Region"));
    bool found = error != NULL;
    xml_free(root);
    return found;
}

bool parse_content_range(struct content_range *range, const char *text)
{
    if (!text || !text_starts(text, "bytes "))
        return false;
    text = text_number(text + strlen("bytes "), &range->first);
    text = text && *text == '-' ? text_number(text + 1, &range->last) : NULL;
    text = text && *text == '/' ? text_number(text + 1, &range->total) : NULL;
    return text && !*text && range->first <= range->last && range->last < range->total;
}

void page_free(struct page *page)
{
    for (size_t i = 0; i < page->items.count; i++) {
        free(page->items.items[i].key);
        free(page->items.items[i].upload_id);
        free(page->items.items[i].etag);
    }
    free(page->items.items);
    free(page->next);
    free(page->next_upload);
    *page = (struct page){0};
}

struct page_reader {
    struct page *page;
    xmlNode *root;
    const char *prefix;
    bool encoded;
    const char *flaw;
};

static struct page_reader reader_open(struct page *page, const char *prefix, xmlNode *root)
{
    page_free(page);
    const char *encoding = xml_text(root, "EncodingType");
    return (struct page_reader){.page = page,
                                .root = root,
                                .prefix = prefix,
                                .encoded = encoding && strcmp(encoding, "url") == 0,
                                .flaw = root ? NULL : XML_UNEXPECTED};
}

static const char *reader_close(struct page_reader *reader)
{
    xml_free(reader->root);
    return reader->flaw;
}

static char *copy_text(struct page_reader *reader, const char *text)
{
    char *copy = text && *text ? strdup(text) : NULL;
    if (text && *text && !copy)
        reader->flaw = NO_MEMORY;
    return copy;
}

/* Some stores claim to encode keys but leave folders as they are. Decoding those breaks the prefix. */
static char *copy_key(struct page_reader *reader, const char *text)
{
    char *key = copy_text(reader, text);
    if (key && reader->encoded && url_decode(key) && !text_starts(key, reader->prefix))
        memcpy(key, text, strlen(text) + 1);
    return key;
}

/* The page takes ownership of the item's strings. */
static void add(struct page_reader *reader, struct s3_item item)
{
    if (!array_push(&reader->page->items, item)) {
        reader->flaw = NO_MEMORY;
        free(item.key);
        free(item.upload_id);
        free(item.etag);
    }
}

static void add_keyed(struct page_reader *reader, const char *key, struct s3_item item)
{
    item.key = copy_key(reader, key);
    if (!reader->flaw && (!item.key || !text_starts(item.key, reader->prefix)))
        reader->flaw = "the listing holds a key that was not asked for";
    add(reader, item);
}

static int64_t time_of(const xmlNode *node, const char *name)
{
    int64_t ms;
    return text_time(xml_text(node, name), &ms) && ms > 0 ? ms : 0;
}

/* Reads whether more pages follow. Call it once page->next is set, since they need that marker. */
static void read_truncation(struct page_reader *reader)
{
    if (reader->flaw)
        return;
    const char *text = xml_text(reader->root, "IsTruncated");
    reader->page->truncated = text && strcasecmp(text, "true") == 0;
    if (!reader->page->truncated && (!text || strcasecmp(text, "false") != 0))
        reader->flaw = "the listing does not say whether it is complete";
    else if (reader->page->truncated && !reader->page->next)
        reader->flaw = "the listing is cut short and does not say where to go on";
}

const char *parse_objects(struct page *page, const char *prefix, const char *data, size_t size)
{
    struct page_reader reader = reader_open(page, prefix, xml_parse(data, size, "ListBucketResult"));
    for (const xmlNode *node = xml_child(reader.root, "Contents"); node; node = xml_next(node)) {
        struct s3_item item = {.modified_ms = time_of(node, "LastModified")};
        const char *rest = text_number(xml_text(node, "Size"), &item.size);
        if (!rest || *rest)
            reader.flaw = "the listing holds an object without a size";
        add_keyed(&reader, xml_text(node, "Key"), item);
    }
    for (const xmlNode *node = xml_child(reader.root, "CommonPrefixes"); node; node = xml_next(node))
        add_keyed(&reader, xml_text(node, "Prefix"), (struct s3_item){.folder = true});
    page->next = copy_text(&reader, xml_text(reader.root, "NextContinuationToken"));
    if (!page->next) {
        page->next = copy_key(&reader, xml_text(reader.root, "NextMarker"));
        page->by_marker = true;
    }
    read_truncation(&reader);
    return reader_close(&reader);
}

const char *parse_uploads(struct page *page, const char *prefix, const char *data, size_t size)
{
    struct page_reader reader =
        reader_open(page, prefix, xml_parse(data, size, "ListMultipartUploadsResult"));
    for (const xmlNode *node = xml_child(reader.root, "Upload"); node; node = xml_next(node)) {
        struct s3_item item = {.modified_ms = time_of(node, "Initiated"),
                               .upload_id = copy_text(&reader, xml_text(node, "UploadId"))};
        if (!item.upload_id && !reader.flaw)
            reader.flaw = "the listing holds an upload without an id";
        add_keyed(&reader, xml_text(node, "Key"), item);
    }
    page->next = copy_key(&reader, xml_text(reader.root, "NextKeyMarker"));
    page->next_upload = copy_text(&reader, xml_text(reader.root, "NextUploadIdMarker"));
    /* Some stores page by the upload id alone. */
    if (!page->next && page->next_upload && page->items.count)
        page->next = copy_text(&reader, page->items.items[page->items.count - 1].key);
    read_truncation(&reader);
    return reader_close(&reader);
}

const char *parse_parts(struct page *page, const char *prefix, const char *data, size_t size)
{
    struct page_reader reader = reader_open(page, prefix, xml_parse(data, size, "ListPartsResult"));
    for (const xmlNode *node = xml_child(reader.root, "Part"); node; node = xml_next(node)) {
        struct s3_item item = {.modified_ms = time_of(node, "LastModified"),
                               .etag = copy_text(&reader, xml_text(node, "ETag"))};
        text_number(xml_text(node, "PartNumber"), &item.part);
        text_number(xml_text(node, "Size"), &item.size);
        item.with_crc = crc32c_from_base64(&item.crc32c, xml_text(node, "ChecksumCRC32C"));
        add(&reader, item);
    }
    page->next = copy_text(&reader, xml_text(reader.root, "NextPartNumberMarker"));
    read_truncation(&reader);
    return reader_close(&reader);
}

const char *parse_undeleted(struct page *page, const char *prefix, const char *data, size_t size)
{
    struct page_reader reader = reader_open(page, prefix, xml_parse(data, size, "DeleteResult"));
    for (const xmlNode *node = xml_child(reader.root, "Error"); node; node = xml_next(node))
        add_keyed(&reader, xml_text(node, "Key"), (struct s3_item){0});
    return reader_close(&reader);
}
