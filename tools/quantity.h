/* Numbers, sizes and durations, as people type and read them. */
#ifndef TOOLS_QUANTITY_H
#define TOOLS_QUANTITY_H

#include <stdbool.h>
#include <stdint.h>

/* 1000, 1_000, -1 */
bool parse_integer(const char *text, int64_t *value);
/* 512MiB and 512M count in 1024s, 1.5GB in 1000s, and a bare number in bytes. */
bool parse_size(const char *text, uint64_t *bytes);
/* 90s, 1h30m, 7d, "2 weeks". Only 0 needs no unit. */
bool parse_duration(const char *text, double *seconds);

/* Returned by value, and good until the end of the expression unless assigned. */
struct words {
    char text[48];
};

struct words format_size(double bytes);
struct words format_duration(double seconds);
/* In UTC, as RFC 3339 has it. */
struct words format_time(int64_t ms);

double seconds_now(void);

#endif
