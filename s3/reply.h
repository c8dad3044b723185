/* Parsers of the store's replies: pure functions of untrusted bytes. */
#ifndef S3_REPLY_H
#define S3_REPLY_H

#include "base/size.h"
#include "s3/s3.h"

/* An <Error> document. What it lacks is empty. */
struct error_reply {
    char code[64], message[512], request_id[64], region[64];
};

bool parse_error_reply(struct error_reply *error_reply, const char *data, size_t size);

struct content_range {
    uint64_t first, last, total;
};

bool parse_content_range(struct content_range *range, const char *text);

/* A page of objects, uploads or parts. Empty when zeroed. */
struct page {
    ARRAY(struct s3_item) items;
    bool truncated;
    char *next, *next_upload; /* where the next page starts */
    bool by_marker;           /* a store without ListObjectsV2 answered in the older form */
};

/*
 * These replace the page and return NULL, or what is wrong with the reply. Running out of memory counts as
 * that. `prefix` is the one asked for.
 */
typedef const char *page_parser(struct page *page, const char *prefix, const char *data, size_t size);
page_parser parse_objects, parse_uploads, parse_parts;
/* The keys that a DeleteObjects failed on. */
page_parser parse_undeleted;
void page_free(struct page *page);

#endif
