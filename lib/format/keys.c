#include "format/keys.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/random.h"
#include "base/size.h"

#define STEP_FIELD "{step}"
enum {
    NONCE_DIGITS = 8,
    RUN_DIGITS = S3CKPT_RUN_ID_SIZE - 1,
    SAVE_LENGTH = SAVE_ID_SIZE - 1,
    STEP_DIGITS = 19
};

/* Each of the next functions moves *at past what it matches. */

static bool skip(const char **at, const char *text)
{
    size_t length = strlen(text);
    if (strncmp(*at, text, length) != 0)
        return false;
    *at += length;
    return true;
}

static bool skip_hex(const char **at, size_t digits)
{
    if (strspn(*at, "0123456789abcdef") < digits)
        return false;
    *at += digits;
    return true;
}

/* Reads a number only as printf would write it, padded with zeros to `width`. */
static bool take_number(const char **at, size_t width, int64_t *number)
{
    size_t digits = strspn(*at, "0123456789");
    if (digits < width || (digits > width && **at == '0'))
        return false;
    for (*number = 0; digits; digits--)
        if (!checked_mul(*number, 10, number) || !checked_add(*number, *(*at)++ - '0', number))
            return false;
    return true;
}

static bool take_save(const char **at, char save[SAVE_ID_SIZE])
{
    if (!save_id_starts(*at))
        return false;
    memcpy(save, *at, SAVE_LENGTH);
    save[SAVE_LENGTH] = '\0';
    *at += SAVE_LENGTH;
    return true;
}

static bool skip_writer(const char **at)
{
    int64_t rank;
    return take_number(at, 5, &rank) && skip(at, "-") && skip_hex(at, NONCE_DIGITS);
}

s3ckpt_status name_check(const char *name, s3ckpt_error *error)
{
    bool good = name[0] && name[0] != '.' && strlen(name) < NAME_SIZE;
    for (const char *at = name; good && *at; at++)
        good = *at != '/' && (unsigned char)*at >= ' ' && *at != 0x7f;
    if (good && text_is_utf8(name))
        return S3CKPT_OK;
    return fail(
        error, S3CKPT_INVALID,
        "\"%s\" cannot name a checkpoint; use 1 to %d bytes of UTF-8 with no slash, control character or "
        "leading dot",
        name, NAME_SIZE - 1);
}

s3ckpt_status template_check(const char *name_template, s3ckpt_error *error)
{
    TRY(name_check(name_template, error));
    const char *field = strstr(name_template, STEP_FIELD);
    if (!field || strstr(field + 1, STEP_FIELD) || strlen(name_template) + STEP_DIGITS >= NAME_SIZE)
        return fail(error, S3CKPT_INVALID,
                    "the template \"%s\" must hold " STEP_FIELD " once, as in \"step-" STEP_FIELD
                    "\", and at most %d bytes",
                    name_template, NAME_SIZE - 1 - STEP_DIGITS);
    return S3CKPT_OK;
}

void name_of_step(const char *name_template, int64_t step, char name[NAME_SIZE])
{
    const char *field = strstr(name_template, STEP_FIELD);
    text_print(name, NAME_SIZE, "%.*s%" PRId64 "%s", (int)(field - name_template), name_template, step,
               field + strlen(STEP_FIELD));
}

bool name_to_step(const char *name_template, const char *name, int64_t *step)
{
    const char *field = strstr(name_template, STEP_FIELD), *suffix = field + strlen(STEP_FIELD);
    size_t before = (size_t)(field - name_template), after = strlen(suffix), length = strlen(name);
    if (length <= before + after || length - before - after > STEP_DIGITS ||
        strncmp(name, name_template, before) != 0 || strcmp(name + length - after, suffix) != 0)
        return false;
    char digits[STEP_DIGITS + 1] = {0};
    memcpy(digits, name + before, length - before - after);
    const char *at = digits;
    return take_number(&at, 1, step) && !*at;
}

bool run_id_valid(const char *run_id)
{
    return skip_hex(&run_id, RUN_DIGITS) && !*run_id;
}

static uint32_t place_hash(const char *root_url, const char *name)
{
    uint64_t hash = hash_bytes(HASH_START, root_url, strlen(root_url));
    return (uint32_t)hash_mix(hash_bytes(hash_bytes(hash, "/", 1), name, strlen(name)));
}

void save_id_make(const char *run_id, uint32_t count, const char *root_url, const char *name,
                  char save[SAVE_ID_SIZE])
{
    text_print(save, SAVE_ID_SIZE, "%s-%08" PRIx32 "-%08" PRIx32, run_id, count, place_hash(root_url, name));
}

bool save_id_starts(const char *text)
{
    return skip_hex(&text, RUN_DIGITS) && skip(&text, "-") && skip_hex(&text, 8) && skip(&text, "-") &&
           skip_hex(&text, 8);
}

bool save_id_valid(const char *text)
{
    return save_id_starts(text) && !text[SAVE_LENGTH];
}

bool save_id_is_native(const char *save, const char *root_url, const char *name)
{
    return strcmp(save + SAVE_LENGTH - 8, key_format("%08" PRIx32, place_hash(root_url, name)).text) == 0;
}

int commit_id_compare(const struct commit_id *a, const struct commit_id *b)
{
    return a->generation != b->generation ? COMPARE(a->generation, b->generation) : strcmp(a->save, b->save);
}

struct key key_format(const char *format, ...)
{
    struct key key;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(key.text, sizeof key.text, format, arguments);
    va_end(arguments);
    return key;
}

struct key key_manifest(const char *name, const struct commit_id *id)
{
    return key_format("%s/manifest-%" PRId64 "-%" PRId64 "-%s.json", name, id->generation, id->timeline,
                      id->save);
}

struct key key_catalog(const char *name, const char *save, uint32_t nonce)
{
    return key_format("%s/%s/catalog-%08" PRIx32, name, save, nonce);
}

struct key key_index(const char *name, const char *save, struct writer_id writer)
{
    return key_format("%s/%s/index/%05" PRIu32 "-%08" PRIx32, name, save, writer.rank, writer.nonce);
}

struct key key_data(const char *name, const char *save, struct writer_id writer, uint32_t number)
{
    return key_format("%s/%s/data/%05" PRIu32 "-%08" PRIx32 "-%" PRIu32, name, save, writer.rank,
                      writer.nonce, number);
}

int64_t key_data_number(const char *key)
{
    const char *name = strrchr(key, '/'), *dash = name ? strrchr(name, '-') : NULL;
    bool in_data = dash && name - key >= 5 && memcmp(name - 5, "/data", 5) == 0;
    return in_data && !strstr(name, UPLOAD_BOOKMARK) ? strtoll(dash + 1, NULL, 10) : -1;
}

struct key key_pin(const char *name)
{
    return key_format("%s/pin", name);
}

struct key key_mark(const char *name, const char *save, uint32_t nonce)
{
    return key_format("%s/deleting-%s-%08" PRIx32, name, save, nonce);
}

struct key key_flag(const char *name, const char *save)
{
    return key_format("%s/damaged-%s", name, save);
}

struct key key_hold(const char *name, const char *save, const char *holder)
{
    return key_format("%s/hold-%s-%s", name, save, holder);
}

const char *key_holder(const char *key)
{
    return key + strlen(key) - SAVE_LENGTH;
}

static bool skip_object(const char **at)
{
    int64_t number;
    if (skip(at, "/catalog-"))
        return skip_hex(at, NONCE_DIGITS);
    if (skip(at, "/index/"))
        return skip_writer(at);
    return skip(at, "/data/") && skip_writer(at) && skip(at, "-") && take_number(at, 1, &number);
}

enum key_kind key_classify(const char *rest, struct commit_id *id)
{
    const char **at = &rest;
    enum key_kind kind = KEY_FOREIGN;
    *id = (struct commit_id){0};
    if (skip(at, "pin")) {
        kind = KEY_PIN;
    } else if (skip(at, "manifest-")) {
        /* The bound leaves room to increment either number. */
        if (take_number(at, 1, &id->generation) && skip(at, "-") && take_number(at, 1, &id->timeline) &&
            skip(at, "-") && take_save(at, id->save) && skip(at, ".json") &&
            MAX(id->generation, id->timeline) < INT64_MAX / 2)
            kind = KEY_MANIFEST;
    } else if (skip(at, "deleting-")) {
        if (take_save(at, id->save) && skip(at, "-") && skip_hex(at, NONCE_DIGITS))
            kind = KEY_MARK;
    } else if (skip(at, "damaged-")) {
        if (take_save(at, id->save))
            kind = KEY_FLAG;
    } else if (skip(at, "hold-")) {
        char holder[SAVE_ID_SIZE];
        if (take_save(at, id->save) && skip(at, "-") && take_save(at, holder))
            kind = KEY_HOLD;
    } else if (take_save(at, id->save) && skip_object(at)) {
        skip(at, UPLOAD_BOOKMARK); /* An unfinished copy has these, and they go with its save. */
        kind = KEY_OBJECT;
    }
    return *rest ? KEY_FOREIGN : kind;
}
