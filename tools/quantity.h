/* These functions parse and format numbers, sizes and durations as people write them. */
#ifndef TOOLS_QUANTITY_H
#define TOOLS_QUANTITY_H

#include <stdbool.h>
#include <stdint.h>

/* Accepts forms such as 1000, 1_000 and -1. */
bool parse_integer(const char *text, int64_t *value);
/* 512MiB and 512M count in 1024s, 1.5GB in 1000s, and a bare number in bytes. */
bool parse_size(const char *text, uint64_t *bytes);
/* Accepts forms such as 90s, 1h30m, 7d and "2 weeks". Only 0 needs no unit. */
bool parse_duration(const char *text, double *seconds);

/* This text is returned by value: assign it to keep it beyond the expression. */
struct words {
    char text[48];
};

struct words format_size(double bytes);
struct words format_duration(double seconds);
/* Formats a time in UTC, by RFC 3339. */
struct words format_time(int64_t ms);

double seconds_now(void);

#endif
