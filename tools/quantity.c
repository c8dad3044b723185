#include "quantity.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#define BLANKS " \t\r\n"

/* Copies a decimal number without its underscores, and moves past it and the blanks around it. */
static bool take_number(const char **text, char *to, size_t size)
{
    const char *at = *text + strspn(*text, BLANKS);
    size_t length = 0;
    if (!isdigit((unsigned char)*at))
        return false;
    for (bool point = false; length + 1 < size; at++) {
        bool joins = (*at == '_' || (*at == '.' && !point)) && isdigit((unsigned char)at[1]);
        if (!joins && !isdigit((unsigned char)*at))
            break;
        point |= *at == '.';
        if (*at != '_')
            to[length++] = *at;
    }
    to[length] = '\0';
    *text = at + strspn(at, BLANKS);
    return length + 1 < size;
}

/* Copies a run of letters, perhaps empty, and moves past it and the blanks after it. */
static void take_unit(const char **text, char *to, size_t size)
{
    size_t length = 0;
    while (isalpha((unsigned char)**text) && length + 1 < size)
        to[length++] = *(*text)++;
    to[length] = '\0';
    *text += strspn(*text, BLANKS);
}

bool parse_integer(const char *text, int64_t *value)
{
    char digits[32];
    text += strspn(text, BLANKS);
    bool negative = *text == '-';
    text += negative || *text == '+';
    if (!take_number(&text, digits, sizeof digits) || *text || strchr(digits, '.'))
        return false;
    errno = 0;
    *value = strtoll(digits, NULL, 10) * (negative ? -1 : 1);
    return errno == 0;
}

bool parse_size(const char *text, uint64_t *bytes)
{
    static const char prefixes[] = "kmgtp";
    char digits[32], unit[8];
    if (!take_number(&text, digits, sizeof digits))
        return false;
    take_unit(&text, unit, sizeof unit);
    long double size = strtold(digits, NULL);
    const char *prefix = *unit ? strchr(prefixes, tolower((unsigned char)*unit)) : NULL;
    const char *rest = prefix ? unit + 1 : unit;
    bool decimal = strcasecmp(rest, "b") == 0;
    bool binary = !*rest || (prefix && (strcasecmp(rest, "ib") == 0 || strcasecmp(rest, "i") == 0));
    for (const char *power = prefixes; prefix && power <= prefix; power++)
        size *= decimal ? 1000 : 1024;
    if (*text || !(decimal || binary) || size >= 0x1p63L || (!prefix && strchr(digits, '.')))
        return false;
    *bytes = (uint64_t)(size + 0.5L);
    return true;
}

static double unit_seconds(const char *unit)
{
    static const struct {
        const char *spellings;
        double seconds;
    } units[] = {{" ms ", 0.001},
                 {" s sec secs second seconds ", 1},
                 {" m min mins minute minutes ", 60},
                 {" h hr hrs hour hours ", 3600},
                 {" d day days ", 86400},
                 {" w week weeks ", 604800}};
    char word[16];
    snprintf(word, sizeof word, " %s ", unit);
    /* Other tools read "M" as a month, and taking it for a minute would prune too much. */
    for (size_t i = 0; i < sizeof units / sizeof *units && strcmp(unit, "M") != 0; i++)
        if (strcasestr(units[i].spellings, word))
            return units[i].seconds;
    return 0;
}

bool parse_duration(const char *text, double *seconds)
{
    *seconds = 0;
    do {
        char digits[32], unit[12];
        if (!take_number(&text, digits, sizeof digits))
            return false;
        take_unit(&text, unit, sizeof unit);
        double count = strtod(digits, NULL), each = unit_seconds(unit);
        if (each == 0 && (*unit || count != 0))
            return false;
        *seconds += count * each;
    } while (*text);
    return *seconds < 1e11;
}

struct words format_size(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t unit = 0;
    for (; bytes >= 1023.95 && unit + 1 < sizeof units / sizeof *units; unit++)
        bytes /= 1024;
    struct words words;
    snprintf(words.text, sizeof words.text, "%.*f %s", unit > 0, bytes, units[unit]);
    return words;
}

struct words format_duration(double seconds)
{
    struct words words;
    long whole = seconds < 1e9 ? (long)(seconds + 0.5) : 1000000000;
    if (seconds < 0.9995)
        snprintf(words.text, sizeof words.text, "%.0fms", seconds * 1000);
    else if (whole < 60)
        snprintf(words.text, sizeof words.text, "%.*fs", seconds < 10, seconds);
    else if (whole < 3600)
        snprintf(words.text, sizeof words.text, "%ldm%02lds", whole / 60, whole % 60);
    else
        snprintf(words.text, sizeof words.text, "%ldh%02ldm", whole / 3600, whole / 60 % 60);
    return words;
}

struct words format_time(int64_t ms)
{
    struct words words = {"-"};
    time_t seconds = ms / 1000;
    struct tm parts;
    if (ms > 0 && gmtime_r(&seconds, &parts))
        strftime(words.text, sizeof words.text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return words;
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
