/* These pure functions compute AWS Signature Version 4, and the digests that requests carry. */
#ifndef S3_SIGN_H
#define S3_SIGN_H

#include <sys/uio.h>

#include "base/buffer.h"

/* Fields are query parameters, or headers with lower-case names. Their strings are borrowed. */
struct fields {
    struct field {
        const char *name, *value;
    } items[20];
    size_t count;
};

/* Adds or replaces a field, and keeps the fields sorted. A NULL value removes it. */
void fields_set(struct fields *fields, const char *name, const char *value);
/* Appends the fields as a canonical query string. */
void fields_encode(struct buffer *to, const struct fields *query);

struct keys {
    char id[256], secret[256], token[8192];
    int64_t expires_ms; /* It is 0 if the keys do not expire. */
};

struct signing {
    const char *method, *host;
    const char *path, *query; /* These are already URL-encoded. */
    const struct fields *headers;
    const char *payload_hash;
    const char *region, *service;
    const struct keys *keys;
    int64_t now_ms;
};

#define UNSIGNED_PAYLOAD "UNSIGNED-PAYLOAD"

/*
 * Appends every header to send, Host and Authorization too, as a "name: value" line. Keys without an id make
 * an anonymous request. Returns false if memory ran out.
 */
bool sign_request(struct buffer *lines, const struct signing *signing);

enum { SHA256_HEX_SIZE = 65, CRC32C_BASE64_SIZE = 9 };

struct md5 {
    char hex[33], base64[25];
};

bool digest_sha256(char hex[SHA256_HEX_SIZE], const struct iovec *spans, size_t count);
bool digest_md5(struct md5 *md5, const struct iovec *spans, size_t count);
void crc32c_base64(char text[CRC32C_BASE64_SIZE], uint32_t crc);
/* Returns false if the text, which may be NULL, is no such checksum. */
bool crc32c_from_base64(uint32_t *crc, const char *text);

#endif
