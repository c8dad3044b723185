/*
 * Everything that the command prints passes through here. Results go to standard output, and the rest to
 * standard error. Text is escaped, so that a stored name cannot control a terminal.
 */
#ifndef TOOLS_OUTPUT_H
#define TOOLS_OUTPUT_H

#include <jansson.h>

#include "s3ckpt.h"

#define FORMAT_AT(place) __attribute__((format(printf, place, place + 1)))

/* Returns the pointer. If it is NULL, the command exits as out of memory. */
void *need(void *pointer) __attribute__((returns_nonnull));
/* The caller frees the result. */
char *text_format(const char *format, ...) FORMAT_AT(1);

/* Prints one line of results. */
void say(const char *format, ...) FORMAT_AT(1);
/* Prints "s3ckpt: " and a message, which may continue in indented lines. */
void complain(const char *format, ...) FORMAT_AT(1);

/* Cells fill a table row by row. */
struct text_table {
    const char *alignment; /* This has an 'l' or an 'r' for each column. */
    char **cells;
    size_t count;
};

/* Adds a cell for each of the words. */
void table_titles(struct text_table *table, const char *words);
void table_cell(struct text_table *table, const char *format, ...) FORMAT_AT(2);
/* Leaves the rest of the row empty. */
void table_end_row(struct text_table *table);
/* Prints the table, and empties it. */
void table_print(struct text_table *table);

/* Returns a JSON string, in which bytes that are not UTF-8 are escaped. */
json_t *text_json(const char *text);
/* Returns a JSON number, or null for NaN and infinity. */
json_t *real_json(double value);
json_t *dims_json(const int64_t *dims, int ndim);
/* Returns the entry's kind and bytes, and a tensor's dtype and shape. */
json_t *form_json(const s3ckpt_entry *entry);
/* Returns the JSON on one line. The caller frees it. */
char *flat_text(const json_t *json);
json_t *policy_json(const s3ckpt_policy *policy);
json_t *info_json(const s3ckpt_info *info);
json_t *item_json(const s3ckpt_item *item);
/* These three take ownership of the value. */
void put(json_t *object, const char *key, json_t *value);
void push(json_t *array, json_t *value);
void print_json(json_t *value);
#define put_count(object, key, count) put(object, key, json_integer((json_int_t)(count)))

double progress_fraction(const s3ckpt_progress *progress);
const char *kind_name(s3ckpt_kind kind);
const char *condition_name(s3ckpt_condition condition);

#endif
