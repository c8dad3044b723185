#include "output.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "command.h"
#include "progress.h"
#include "quantity.h"

void *need(void *pointer)
{
    if (!pointer) {
        fputs("s3ckpt: out of memory\n", stderr);
        exit(EXIT_FAILED);
    }
    return pointer;
}

/* Sets `text` from the arguments after `format`. */
#define FORMAT_INTO(text, format)                                                                            \
    do {                                                                                                     \
        va_list arguments;                                                                                   \
        va_start(arguments, format);                                                                         \
        int length = vasprintf(&(text), format, arguments);                                                  \
        va_end(arguments);                                                                                   \
        need(length < 0 ? NULL : (text));                                                                    \
    } while (0)

char *text_format(const char *format, ...)
{
    char *text;
    FORMAT_INTO(text, format);
    return text;
}

static bool turns_direction(wchar_t letter)
{
    return (letter >= 0x202a && letter <= 0x202e) || (letter >= 0x2066 && letter <= 0x2069);
}

/* Returns a copy to free, with unprintable bytes as \xNN. `keep_lines` keeps breaks before indented lines. */
static char *escape(const char *text, bool keep_lines)
{
    size_t left = strlen(text), length = 0;
    char *escaped = need(calloc(left + 1, 4));
    while (left > 0) {
        wchar_t letter;
        size_t size = mbrtowc(&letter, text, left, &(mbstate_t){0});
        if (size <= left && ((iswprint((wint_t)letter) && !turns_direction(letter)) ||
                             (keep_lines && strncmp(text, "\n  ", 3) == 0))) {
            memcpy(escaped + length, text, size);
            length += size;
        } else {
            size = 1;
            length += (size_t)snprintf(escaped + length, 5, "\\x%02x", (unsigned char)*text);
        }
        text += size;
        left -= size;
    }
    return escaped;
}

static size_t columns_of(const char *text)
{
    size_t columns = 0, size;
    wchar_t letter;
    for (size_t left = strlen(text); left > 0; left -= size, text += size) {
        size = mbrtowc(&letter, text, left, &(mbstate_t){0});
        if (size > left)
            return columns + left;
        columns += (size_t)abs(wcwidth(letter));
    }
    return columns;
}

static void print_line(FILE *to, const char *prefix, char *text)
{
    char *escaped = escape(text, to == stderr);
    progress_clear();
    if (to == stderr)
        fflush(stdout);
    fprintf(to, "%s%s\n", prefix, escaped);
    free(escaped);
    free(text);
}

void say(const char *format, ...)
{
    char *text;
    FORMAT_INTO(text, format);
    print_line(stdout, "", text);
}

void complain(const char *format, ...)
{
    char *text;
    FORMAT_INTO(text, format);
    print_line(stderr, "s3ckpt: ", text);
}

void table_cell(struct text_table *table, const char *format, ...)
{
    char *text;
    FORMAT_INTO(text, format);
    bool full = (table->count & (table->count - 1)) == 0;
    if (full)
        table->cells =
            (char **)need(reallocarray((void *)table->cells, 2 * table->count + 1, sizeof(char *)));
    table->cells[table->count++] = escape(text, false);
    free(text);
}

void table_titles(struct text_table *table, const char *words)
{
    while (*words) {
        size_t length = strcspn(words, " ");
        table_cell(table, "%.*s", (int)length, words);
        words += length + (words[length] != '\0');
    }
}

void table_end_row(struct text_table *table)
{
    while (table->count % strlen(table->alignment) != 0)
        table_cell(table, "%s", "");
}

void table_print(struct text_table *table)
{
    size_t columns = strlen(table->alignment), owed = 0;
    size_t *widths = need(calloc(columns, sizeof *widths));
    for (size_t i = 0; i < table->count; i++) {
        size_t width = columns_of(table->cells[i]);
        if (width > widths[i % columns])
            widths[i % columns] = width;
    }
    progress_clear();
    /* Padding is printed only when text follows it, so that no line ends in spaces. */
    for (size_t i = 0; i < table->count; i++) {
        char *cell = table->cells[i];
        size_t column = i % columns, padding = widths[column] - columns_of(cell);
        bool right = table->alignment[column] == 'r';
        owed += right ? padding : 0;
        if (*cell) {
            printf("%*s%s", (int)owed, "", cell);
            owed = 0;
        }
        owed += 2 + (right ? 0 : padding);
        if (column + 1 == columns) {
            putchar('\n');
            owed = 0;
        }
        free(cell);
    }
    free(widths);
    free((void *)table->cells);
    *table = (struct text_table){.alignment = table->alignment};
}

json_t *text_json(const char *text)
{
    json_t *json = json_string(text);
    if (!json) {
        char *escaped = escape(text, true);
        json = json_string(escaped);
        free(escaped);
    }
    return json;
}

json_t *real_json(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

void put(json_t *object, const char *key, json_t *value)
{
    need(json_object_set_new(object, key, value) == 0 ? object : NULL);
}

void push(json_t *array, json_t *value)
{
    need(json_array_append_new(array, value) == 0 ? array : NULL);
}

void print_json(json_t *value)
{
    progress_clear();
    json_dumpf(need(value), stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15));
    putchar('\n');
    json_decref(value);
}

json_t *dims_json(const int64_t *dims, int ndim)
{
    json_t *json = json_array();
    for (int i = 0; i < ndim; i++)
        push(json, json_integer(dims[i]));
    return json;
}

char *flat_text(const json_t *json)
{
    return need(json_dumps(json, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)));
}

const char *kind_name(s3ckpt_kind kind)
{
    static const char *const kinds[] = {[S3CKPT_KIND_BLOB] = "blob",
                                        [S3CKPT_KIND_VALUE] = "value",
                                        [S3CKPT_KIND_FILE] = "file",
                                        [S3CKPT_KIND_TENSOR] = "tensor"};
    return kinds[kind];
}

json_t *form_json(const s3ckpt_entry *entry)
{
    json_t *json = json_object();
    put(json, "kind", json_string(kind_name(entry->kind)));
    if (entry->kind == S3CKPT_KIND_TENSOR) {
        put(json, "dtype", json_string(s3ckpt_dtype_name(entry->dtype)));
        put(json, "shape", dims_json(entry->shape, entry->ndim));
    }
    put_count(json, "bytes", entry->bytes);
    return json;
}

static json_t *text_or_null(const char *text)
{
    return text && *text ? text_json(text) : json_null();
}

json_t *policy_json(const s3ckpt_policy *policy)
{
    json_t *json = json_object();
    put_count(json, "keep", policy->keep);
    if (policy->keep_every)
        put_count(json, "keep_every", policy->keep_every);
    if (policy->keep_within > 0)
        put(json, "keep_within", real_json(policy->keep_within));
    if (policy->keep_best) {
        put_count(json, "keep_best", policy->keep_best);
        put(json, "metric", text_json(policy->metric));
        put(json, "maximize", json_boolean(policy->maximize));
    }
    if (policy->grace_seconds != 0)
        put(json, "grace_seconds", real_json(policy->grace_seconds));
    return json;
}

json_t *info_json(const s3ckpt_info *info)
{
    json_t *json = json_object();
    json_t *metadata = info->metadata ? json_loads(info->metadata, JSON_ALLOW_NUL, NULL) : NULL;
    put(json, "name", text_json(info->name));
    put(json, "step", info->step < 0 ? json_null() : json_integer(info->step));
    put_count(json, "bytes", info->bytes);
    put_count(json, "stored_bytes", info->stored_bytes);
    put(json, "committed",
        text_or_null(info->committed_ms > 0 ? format_time(info->committed_ms).text : NULL));
    put(json, "template", text_or_null(info->name_template));
    put_count(json, "timeline", info->timeline);
    put_count(json, "world_size", info->world_size);
    put(json, "save_id", text_or_null(info->save_id));
    json_t *needs = json_array();
    for (size_t i = 0; i < info->need_count; i++)
        push(needs, text_json(info->needs[i].name));
    put(json, "needs", needs);
    put(json, "metadata", metadata ? metadata : json_object());
    put(json, "policy", info->policy ? policy_json(info->policy) : json_null());
    return json;
}

const char *condition_name(s3ckpt_condition condition)
{
    if (condition == S3CKPT_IS_COMMITTED)
        return "committed";
    return condition == S3CKPT_IS_INCOMPLETE ? "incomplete" : "damaged";
}

double progress_fraction(const s3ckpt_progress *progress)
{
    return progress->bytes_total ? (double)progress->bytes_done / (double)progress->bytes_total : 1;
}

static json_t *progress_json(const s3ckpt_progress *progress)
{
    json_t *json = json_object();
    put_count(json, "bytes_done", progress->bytes_done);
    put_count(json, "bytes_total", progress->bytes_total);
    put_count(json, "world_size", progress->world_size);
    put_count(json, "ranks_counted", progress->ranks_counted);
    put_count(json, "slowest_rank", progress->slowest_rank);
    put(json, "slowest_fraction", real_json(progress->slowest_fraction));
    put(json, "silent_rank", progress->silent_rank < 0 ? json_null() : json_integer(progress->silent_rank));
    put(json, "age_seconds", real_json(progress->age_seconds));
    return json;
}

json_t *item_json(const s3ckpt_item *item)
{
    json_t *json = info_json(item->info);
    put(json, "state", json_string(condition_name(item->condition)));
    put(json, "pinned", json_boolean(item->pinned));
    put(json, "reason", text_json(item->reason));
    put(json, "progress", item->progress ? progress_json(item->progress) : json_null());
    return json;
}
