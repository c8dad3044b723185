#include "s3/sign.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <string.h>
#include <time.h>

#include "base/fork.h"
#include "base/size.h"
#include "s3/text.h"

enum { SHA256_SIZE = 32, MD5_SIZE = 16 };

void fields_set(struct fields *fields, const char *name, const char *value)
{
    size_t at = 0;
    while (at < fields->count && strcmp(fields->items[at].name, name) < 0)
        at++;
    struct field *field = fields->items + at;
    if (at < fields->count && strcmp(field->name, name) == 0)
        memmove(field, field + 1, (--fields->count - at) * sizeof *field);
    if (value && fields->count < COUNT_OF(fields->items)) {
        memmove(field + 1, field, (fields->count++ - at) * sizeof *field);
        *field = (struct field){name, value};
    }
}

void fields_encode(struct buffer *to, const struct fields *query)
{
    for (size_t i = 0; i < query->count; i++) {
        buffer_print(to, "%s%s=", i ? "&" : "", query->items[i].name);
        url_encode(to, query->items[i].value, false);
    }
}

static void to_hex(char *hex, const unsigned char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        *hex++ = "0123456789abcdef"[bytes[i] >> 4];
        *hex++ = "0123456789abcdef"[bytes[i] & 15];
    }
    *hex = '\0';
}

static bool digest(unsigned char *out, const EVP_MD *type, const struct iovec *spans, size_t count)
{
    fork_block();
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool ok = context && EVP_DigestInit_ex(context, type, NULL);
    for (size_t i = 0; ok && i < count; i++)
        ok = EVP_DigestUpdate(context, spans[i].iov_base, spans[i].iov_len);
    ok = ok && EVP_DigestFinal_ex(context, out, NULL);
    EVP_MD_CTX_free(context);
    fork_unblock();
    return ok;
}

bool digest_sha256(char hex[SHA256_HEX_SIZE], const struct iovec *spans, size_t count)
{
    unsigned char bytes[SHA256_SIZE];
    if (!digest(bytes, EVP_sha256(), spans, count))
        return false;
    to_hex(hex, bytes, sizeof bytes);
    return true;
}

bool digest_md5(struct md5 *md5, const struct iovec *spans, size_t count)
{
    unsigned char bytes[MD5_SIZE];
    if (!digest(bytes, EVP_md5(), spans, count))
        return false;
    to_hex(md5->hex, bytes, sizeof bytes);
    EVP_EncodeBlock((unsigned char *)md5->base64, bytes, sizeof bytes);
    return true;
}

void crc32c_base64(char text[CRC32C_BASE64_SIZE], uint32_t crc)
{
    uint8_t bytes[] = {(uint8_t)(crc >> 24), (uint8_t)(crc >> 16), (uint8_t)(crc >> 8), (uint8_t)crc};
    EVP_EncodeBlock((unsigned char *)text, bytes, sizeof bytes);
}

bool crc32c_from_base64(uint32_t *crc, const char *text)
{
    uint8_t bytes[6];
    if (!text || strlen(text) != 8 || EVP_DecodeBlock(bytes, (const unsigned char *)text, 8) != sizeof bytes)
        return false;
    *crc = (uint32_t)bytes[0] << 24 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[2] << 8 | bytes[3];
    return true;
}

static bool hash_canonical(char hex[SHA256_HEX_SIZE], const struct signing *signing,
                           const struct fields *headers, const char *names)
{
    SCOPED(buffer_free) struct buffer text = {0};
    buffer_print(&text, "%s\n%s\n%s\n", signing->method, signing->path, signing->query);
    for (size_t i = 0; i < headers->count; i++)
        buffer_print(&text, "%s:%s\n", headers->items[i].name, headers->items[i].value);
    buffer_print(&text, "\n%s\n%s", names, signing->payload_hash);
    return !text.failed && digest_sha256(hex, &(struct iovec){text.data, text.size}, 1);
}

/* The HMAC of each step is the key of the next. */
static bool chain_hmac(char hex[SHA256_HEX_SIZE], const struct keys *keys, const char *const *steps,
                       size_t count)
{
    unsigned char key[sizeof keys->secret + 4], next[SHA256_SIZE];
    text_print((char *)key, sizeof key, "AWS4%s", keys->secret);
    int size = (int)strlen((char *)key);
    for (size_t i = 0; i < count; i++) {
        if (!HMAC(EVP_sha256(), key, size, (const unsigned char *)steps[i], strlen(steps[i]), next, NULL))
            return false;
        memcpy(key, next, sizeof next);
        size = sizeof next;
    }
    to_hex(hex, key, SHA256_SIZE);
    return true;
}

static bool sign(struct buffer *lines, const struct signing *signing)
{
    char stamp[32], day[9], scope[128], subject[256], hash[SHA256_HEX_SIZE], signature[SHA256_HEX_SIZE];
    struct tm now;
    if (!gmtime_r(&(time_t){signing->now_ms / 1000}, &now))
        return false;
    strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%SZ", &now);
    text_copy_clean(day, sizeof day, stamp);

    struct fields headers = *signing->headers;
    fields_set(&headers, "host", signing->host);
    fields_set(&headers, "x-amz-date", stamp);
    fields_set(&headers, "x-amz-content-sha256", signing->payload_hash);
    fields_set(&headers, "x-amz-security-token", *signing->keys->token ? signing->keys->token : NULL);
    SCOPED(buffer_free) struct buffer names = {0};
    for (size_t i = 0; i < headers.count; i++) {
        buffer_print(&names, "%s%s", i ? ";" : "", headers.items[i].name);
        buffer_print(lines, "%s: %s\n", headers.items[i].name, headers.items[i].value);
    }

    const char *steps[] = {day, signing->region, signing->service, "aws4_request", subject};
    bool ok =
        !names.failed && hash_canonical(hash, signing, &headers, names.data) &&
        text_print(scope, sizeof scope, "%s/%s/%s/aws4_request", day, signing->region, signing->service) &&
        text_print(subject, sizeof subject, "AWS4-HMAC-SHA256\n%s\n%s\n%s", stamp, scope, hash) &&
        chain_hmac(signature, signing->keys, steps, COUNT_OF(steps));
    if (ok)
        buffer_print(lines,
                     "Authorization: AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%s\n",
                     signing->keys->id, scope, names.data, signature);
    return ok && !lines->failed;
}

bool sign_request(struct buffer *lines, const struct signing *signing)
{
    if (!*signing->keys->id) {
        for (size_t i = 0; i < signing->headers->count; i++)
            buffer_print(lines, "%s: %s\n", signing->headers->items[i].name,
                         signing->headers->items[i].value);
        return !lines->failed;
    }
    fork_block();
    bool ok = sign(lines, signing);
    fork_unblock();
    return ok;
}
