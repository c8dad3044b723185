#include <string.h>
#include <strings.h>

#include "base/size.h"
#include "s3/text.h"
#include "store/store.h"

#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
#define AS_FOLDER "; for a folder of this name, start the path with ./"

/* Pasting leaves such characters behind: Unicode's spaces, direction marks and byte order mark. */
static bool is_blank(const char *text, size_t size)
{
    static const char *const RANGES[][2] = {
        {"\t", "\r"},         {" ", " "},           {"\xc2\x85", "\xc2\x85"},
        {"\u00a0", "\u00a0"}, {"\u2000", "\u200f"}, {"\u2028", "\u202f"},
        {"\u205f", "\u2069"}, {"\u3000", "\u3000"}, {"\ufeff", "\ufeff"}};
    for (size_t i = 0; i < COUNT_OF(RANGES); i++)
        if (size == strlen(RANGES[i][0]) && memcmp(text, RANGES[i][0], size) >= 0 &&
            memcmp(text, RANGES[i][1], size) <= 0)
            return true;
    return false;
}

static s3ckpt_status check_ends(const char *location, s3ckpt_error *error)
{
    enum { LONGEST_BLANK = 3 };
    size_t length = strlen(location);
    for (size_t size = 1; size <= MIN(length, LONGEST_BLANK); size++) {
        if (is_blank(location, size))
            return fail(error, S3CKPT_INVALID,
                        "the location starts with a space or an invisible character; remove it");
        if (is_blank(location + length - size, size))
            return fail(
                error, S3CKPT_INVALID,
                "the location ends in a space or a control character; remove it, or add a slash if it is "
                "part of the name");
    }
    if (*location == '"' || *location == '\'')
        return fail(error, S3CKPT_INVALID, "the location starts with a quote; remove the quotes" AS_FOLDER);
    if (text_ends(location, "\""))
        return fail(error, S3CKPT_INVALID,
                    "the location ends in a quote; remove it, or add a slash if it is part of the name");
    return S3CKPT_OK;
}

/* True if the path starts like a URL whose "://" was mistyped, or was shortened by a path library. */
static bool has_broken_scheme(const char *path)
{
    char scheme[8];
    size_t length = strspn(path, ALPHANUMERIC);
    const char *rest = path + length;
    if (!text_print(scheme, sizeof scheme, "%.*s", (int)length, path))
        return false;
    for (char *c = scheme; *c; c++)
        *c = (char)(*c >= 'A' && *c <= 'Z' ? *c | 32 : *c);
    return text_among(scheme, "s3 s3a s3n gs gcs r2 b2 az abfs hdfs file http https") &&
           (strspn(rest, ":;\\") || text_starts(rest, "/:") ||
            text_starts(rest + strcspn(rest, ALPHANUMERIC "/"), "//"));
}

static s3ckpt_status check_path(const char *path, s3ckpt_error *error)
{
    size_t first = strcspn(path, "/"), scheme = strcspn(path, ":/");
    if (scheme && text_starts(path + scheme, "://"))
        return fail(
            error, S3CKPT_INVALID,
            "%.*s:// roots are not supported; give a directory's plain path, or s3://bucket/prefix with "
            "the store's address in AWS_ENDPOINT_URL",
            (int)scheme, path);
    if (*path == '$' || text_starts(path, "~/"))
        return fail(error, S3CKPT_INVALID,
                    "%s starts with a ~ or a variable that nothing has expanded" AS_FOLDER, path);
    if (strncasecmp(path, "arn:", 4) == 0)
        return fail(error, S3CKPT_INVALID,
                    "%s is an ARN; write s3://bucket/prefix, with the name of the bucket or the alias of an "
                    "access point",
                    path);
    if (strncasecmp(path, "s3:/", 4) == 0)
        return fail(error, S3CKPT_INVALID, "%s lacks a slash; write s3://bucket/prefix", path);
    if (has_broken_scheme(path) || memmem(path, first, ".amazonaws.com", strlen(".amazonaws.com")))
        return fail(error, S3CKPT_INVALID,
                    "the location looks like a mistyped URL; write s3://bucket/prefix" AS_FOLDER);
    if (strcasestr(path, "/s3:/"))
        return fail(error, S3CKPT_INVALID,
                    "%s is an s3:// URL that was joined to a local path; pass the URL alone" AS_FOLDER, path);
    return S3CKPT_OK;
}

s3ckpt_status location_check(const char *location, s3ckpt_error *error)
{
    TRY(check_ends(location, error));
    if (strncasecmp(location, "s3://", 5) == 0 || text_starts(location, "./"))
        return S3CKPT_OK;
    return check_path(location, error);
}
