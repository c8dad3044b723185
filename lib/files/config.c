/* Makes a Hugging Face config.json name the dtype that an export converts its tensors to. */
#include <stdlib.h>
#include <string.h>

#include "files/fetch.h"

#define MAX_CONFIG_BYTES (64 * MIB)
#define JSON_SPACE " \t\r\n"

/* Returns the end of the JSON string that starts at `quote`, or the end of the text if it has none. */
static const char *string_end(const char *quote)
{
    const char *at = quote + 1;
    while (*at && *at != '"')
        at += at[0] == '\\' && at[1] ? 2 : 1;
    return at + (*at == '"');
}

static bool starts(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* If the string at `key` is a key for a floating-point dtype, returns where its value starts. */
static const char *dtype_value(const char *key)
{
    if (!starts(key, "\"dtype\"") && !starts(key, "\"torch_dtype\""))
        return NULL;
    const char *at = string_end(key);
    at += strspn(at, JSON_SPACE);
    if (*at != ':')
        return NULL;
    at += 1 + strspn(at + 1, JSON_SPACE);
    return starts(at, "\"float") || starts(at, "\"bfloat16\"") ? at : NULL;
}

/* The text is edited and not parsed, since Python writes Infinity into it, and since all else is to stay. */
static void append_converted(struct buffer *to, const struct buffer *text, const char *dtype)
{
    const char *copied = buffer_text(text), *end = copied + text->size;
    for (const char *at = copied; (at = strchr(at, '"')); at = string_end(at)) {
        const char *value = dtype_value(at);
        if (!value)
            continue;
        buffer_append(to, copied, (size_t)(value - copied));
        buffer_print(to, "\"%s\"", dtype);
        copied = string_end(value);
        at = value;
    }
    buffer_append(to, copied, (size_t)(end - copied));
}

s3ckpt_status output_convert_config(struct output *output, const struct export_plan *plan,
                                    s3ckpt_error *error)
{
    if (output->bytes > MAX_CONFIG_BYTES)
        return fail(error, S3CKPT_INVALID, "%s is too large to name another dtype in; exclude it",
                    output->path);
    s3ckpt_dtype dtype = plan->options->dtype;
    struct buffer text = {0};
    s3ckpt_status status = fetch_whole(plan, output, &text, error);
    if (status == S3CKPT_OK) {
        append_converted(&output->head, &text,
                         dtype == S3CKPT_F32   ? "float32"
                         : dtype == S3CKPT_F16 ? "float16"
                                               : "bfloat16");
        output->regions.count = 0;
        status = output_end_head(output, error);
    }
    buffer_free(&text);
    return status;
}
