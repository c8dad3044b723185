#include "s3/text.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/fork.h"
#include "base/size.h"

bool text_starts(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

bool text_among(const char *word, const char *words)
{
    size_t length = strlen(word);
    while (*words) {
        size_t next = strcspn(words, " ");
        if (next == length && memcmp(word, words, length) == 0)
            return true;
        words += next + (words[next] == ' ');
    }
    return false;
}

static bool is_control(char c)
{
    return (unsigned char)c < ' ' || c == 0x7f;
}

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

bool text_is_token(const char *text)
{
    for (const char *c = text; *c; c++)
        if ((unsigned char)*c <= ' ' || (unsigned char)*c >= 0x7f)
            return false;
    return *text != '\0';
}

bool text_has_control(const char *text)
{
    while (*text && !is_control(*text))
        text++;
    return *text != '\0';
}

void text_copy_clean(char *to, size_t size, const char *from)
{
    size_t length = from ? strnlen(from, size - 1) : 0;
    for (size_t i = 0; i < length; i++)
        to[i] = (char)(is_control(from[i]) ? ' ' : from[i]);
    to[length] = '\0';
}

void text_redact(char *text, const char *secret)
{
    enum { SHORTEST = 6 }; /* A shorter match would hide ordinary words. */
    size_t length = secret ? strlen(secret) : 0;
    for (size_t left = strlen(text); MIN(left, length) >= SHORTEST; text++, left--)
        if (memcmp(text, secret, MIN(left, length)) == 0)
            memset(text, '*', MIN(left, length));
}

const char *text_number(const char *text, uint64_t *value)
{
    if (!text || !is_digit(*text))
        return NULL;
    for (*value = 0; is_digit(*text); text++)
        if (!checked_mul(*value, 10, value) || !checked_add(*value, *text - '0', value))
            return NULL;
    return text;
}

/* Reads a fixed number of digits, then skips one of the `separators` if it is there. */
static bool take_field(const char **text, int digits, int most, const char *separators, int *value)
{
    for (*value = 0; digits > 0; digits--, ++*text) {
        if (!is_digit(**text))
            return false;
        *value = *value * 10 + (**text - '0');
    }
    if (**text && strchr(separators, **text))
        ++*text;
    return *value <= most;
}

static bool parse_zone(const char *text, int *seconds)
{
    *seconds = 0;
    if (!*text || text_among(text, "Z z UTC"))
        return true;
    char sign = *text++;
    int hours, minutes = 0;
    if ((sign != '+' && sign != '-') || !take_field(&text, 2, 23, ":", &hours) ||
        (*text && !take_field(&text, 2, 59, "", &minutes)))
        return false;
    *seconds = (sign == '+' ? 60 : -60) * (hours * 60 + minutes);
    return !*text;
}

bool text_time(const char *text, int64_t *ms)
{
    struct tm time = {0};
    if (!text || !take_field(&text, 4, 9999, "-", &time.tm_year) ||
        !take_field(&text, 2, 12, "-", &time.tm_mon) || !take_field(&text, 2, 31, "Tt ", &time.tm_mday) ||
        !take_field(&text, 2, 23, ":", &time.tm_hour) || !take_field(&text, 2, 59, ":", &time.tm_min) ||
        !take_field(&text, 2, 60, ".", &time.tm_sec))
        return false;
    int fraction = 0, zone;
    for (int scale = 100; is_digit(*text); scale /= 10)
        fraction += (*text++ - '0') * scale;
    if (!time.tm_mon || !time.tm_mday || !parse_zone(text, &zone))
        return false;
    time.tm_year -= 1900;
    time.tm_mon -= 1;
    fork_block();
    *ms = ((int64_t)timegm(&time) - zone) * 1000 + fraction;
    fork_unblock();
    return true;
}

void url_encode(struct buffer *to, const char *text, bool path)
{
    for (; *text; text++) {
        unsigned char c = (unsigned char)*text;
        char escape[] = {'%', "0123456789ABCDEF"[c >> 4], "0123456789ABCDEF"[c & 15]};
        if (is_digit(*text) || ((c | 32) >= 'a' && (c | 32) <= 'z') || strchr(path ? "-._~/" : "-._~", c))
            buffer_append(to, text, 1);
        else
            buffer_append(to, escape, sizeof escape);
    }
}

bool url_decode(char *text)
{
    for (const char *c = strchr(text, '%'); c; c = strchr(c + 1, '%'))
        if (strspn(c + 1, "0123456789abcdefABCDEF") < 2 || text_starts(c, "%00"))
            return false;
    char *to = text;
    for (; *text; text++) {
        if (*text == '%') {
            *to++ = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        } else {
            *to++ = (char)(*text == '+' ? ' ' : *text);
        }
    }
    *to = '\0';
    return true;
}
