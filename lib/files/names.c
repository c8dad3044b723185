#include "files/names.h"

#include <string.h>
#include <strings.h>

#include "base/size.h"

/* The dot is escaped only in a file under ".s3ckpt/", to keep it apart from the attributes. */
static const struct {
    char plain, escaped[4];
} escapes[] = {{'%', "%25"}, {'/', "%2F"}, {'#', "%23"}, {'.', "%2E"}};

const char *name_after(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);
    return strncmp(text, prefix, length) == 0 ? text + length : NULL;
}

const char *name_of_entry(struct buffer *name, const char *attribute, const char *outside)
{
    buffer_truncate(name, 0);
    buffer_print(name, "%s", attribute);
    for (const char *at = outside; *at; at++) {
        bool starts_key = at == outside || at[-1] == '/';
        bool leaves_empty_key = *at == '/' && (starts_key || !at[1]);
        if (*at == '%' || (*at == '#' && starts_key) || leaves_empty_key ||
            (at == outside && name_after(at, S3CKPT_BOOKKEEPING)))
            buffer_print(name, "%%%02X", (unsigned)*at);
        else
            buffer_append(name, at, 1);
    }
    return buffer_text(name);
}

void name_append_plain(struct buffer *to, const char *name)
{
    for (const char *at = name; *at; at++) {
        char plain = *at;
        if (plain == '#' && (at == name || at[-1] == '/'))
            continue;
        for (size_t i = 0; i < COUNT_OF(escapes); i++) {
            if (name_after(at, escapes[i].escaped)) {
                plain = escapes[i].plain;
                at += 2;
                break;
            }
        }
        buffer_append(to, &plain, 1);
    }
}

bool name_is_safe_path(const char *path)
{
    for (const char *at = path;; at++) {
        size_t length = strcspn(at, "/");
        if (length <= 2 && strspn(at, ".") >= length)
            return false;
        at += length;
        if (!*at)
            return true;
    }
}

bool name_has_suffix(const char *name, const char *suffix)
{
    size_t length = strlen(name), suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(name + length - suffix_length, suffix) == 0;
}
