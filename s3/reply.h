/* These pure functions parse the store's replies, which are untrusted. */
#ifndef S3_REPLY_H
#define S3_REPLY_H

#include "base/size.h"
#include "s3/s3.h"

/* This holds an <Error> document. Fields that the document lacks are empty. */
struct error_reply {
    char code[64], message[512], request_id[64], region[64];
};

bool parse_error_reply(struct error_reply *error_reply, const char *data, size_t size);

struct content_range {
    uint64_t first, last, total;
};

bool parse_content_range(struct content_range *range, const char *text);

/* A page lists objects, uploads or parts. A zeroed one is empty. */
struct page {
    ARRAY(struct s3_item) items;
    bool truncated;
    char *next, *next_upload; /* The next page starts at these markers. */
    bool by_marker;           /* A store without ListObjectsV2 answered in the older form. */
};

/* A parser replaces the page. It returns NULL, or what went wrong. `prefix` is the one that was asked for. */
typedef const char *page_parser(struct page *page, const char *prefix, const char *data, size_t size);
page_parser parse_objects, parse_uploads, parse_parts;
/* This one lists the keys that a DeleteObjects failed on. */
page_parser parse_undeleted;
void page_free(struct page *page);

#endif
