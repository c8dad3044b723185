#include "notes/notes.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/size.h"
#include "codec/crc32c.h"
#include "format/wire.h"
#include "notes/pulse.h"

#define NOTE_LIMIT (64 * MIB)

struct key note_key(const s3ckpt_root *root, const char *format, ...)
{
    struct key key = key_format(NOTES_FOLDER "%s/", root->run_id);
    size_t used = strlen(key.text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(key.text + used, sizeof key.text - used, format, arguments);
    va_end(arguments);
    return key;
}

void error_sanitise(s3ckpt_error *error)
{
    if ((unsigned)error->status >= S3CKPT_IN_PROGRESS)
        error->status = S3CKPT_IO_ERROR;
    error->operation[sizeof error->operation - 1] = '\0';
    error->s3_code[sizeof error->s3_code - 1] = '\0';
    error->request_id[sizeof error->request_id - 1] = '\0';
    error->key[sizeof error->key - 1] = '\0';
    error->message[sizeof error->message - 1] = '\0';
}

s3ckpt_status note_post(s3ckpt_root *root, const char *key, const s3ckpt_error *verdict, const void *data,
                        size_t size, const struct call *call)
{
    struct buffer body = {0};
    wire_put_bytes(&body, verdict, verdict ? sizeof *verdict : 0);
    wire_put_bytes(&body, data, size);
    wire_put(&body, crc32c(0, body.data, body.size));
    s3ckpt_status status = body.failed ? fail_memory(call->error)
                                       : store_put_bytes(root->store, key, body.data, body.size, call);
    buffer_free(&body);
    return status;
}

void note_post_failure(s3ckpt_root *root, const char *key, const s3ckpt_error *failure)
{
    struct cancel cancel = {.deadline = clock_now() + LAST_WORDS_SECONDS};
    s3ckpt_error error;
    if (note_post(root, key, failure, NULL, 0, &(struct call){.cancel = &cancel, .error = &error}) !=
        S3CKPT_OK)
        log_print(&root->log, S3CKPT_LOG_INFO, "the other ranks could not be told of the failure: %s",
                  error.message);
}

static void parse_note(const struct buffer *body, struct note *note)
{
    struct wire in = wire_over(body->data, body->size);
    const unsigned char *start = in.at;
    struct wire verdict = wire_get_bytes(&in), data = wire_get_bytes(&in);
    uint32_t crc = crc32c(0, start, (size_t)(in.at - start));
    if (wire_get(&in, UINT32_MAX) != crc || in.bad)
        return;
    note->verdict = (s3ckpt_error){0};
    if (verdict.end - verdict.at == sizeof note->verdict)
        memcpy(&note->verdict, verdict.at, sizeof note->verdict);
    else if (wire_more(&verdict))
        error_set(&note->verdict, S3CKPT_MISMATCH, "another rank failed, and runs another version of s3ckpt");
    error_sanitise(&note->verdict);
    buffer_truncate(&note->data, 0);
    buffer_append(&note->data, data.at, (size_t)(data.end - data.at));
    note->found = true;
}

s3ckpt_status note_read(s3ckpt_root *root, const char *key, struct note *note, const struct call *call)
{
    struct buffer body = {0};
    note->found = false;
    s3ckpt_status status = root->store->ops->load(root->store, key, NOTE_LIMIT, &body, call);
    if (!status)
        parse_note(&body, note);
    buffer_free(&body);
    if (note->data.failed)
        return fail_memory(call->error);
    return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
}

s3ckpt_status note_await(s3ckpt_root *root, const char *key, int rank, struct note *note,
                         const struct call *call)
{
    struct vigil vigil;
    s3ckpt_status status = vigil_begin(&vigil, root, rank, 1, call->error);
    double pause = 0;
    while (!status) {
        status = note_read(root, key, note, call);
        if (status || note->found)
            break;
        status = vigil_check(&vigil, call);
        if (!status)
            status = notes_pause(root, &pause, call);
    }
    vigil_end(&vigil);
    return status;
}

struct clearing {
    size_t prefix_length;
    uint32_t round;
    ARRAY(char *) keys;
};

static s3ckpt_status see_old_note(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct clearing *clearing = user;
    char *rest;
    unsigned long round = strtoul(item->key + clearing->prefix_length, &rest, 16);
    if (round > clearing->round || (round == clearing->round && *rest != '/'))
        return S3CKPT_OK;
    char *key = strdup(item->key);
    if (key && array_push(&clearing->keys, key))
        return S3CKPT_OK;
    free(key);
    return fail_memory(error);
}

void notes_clear(s3ckpt_root *root, const char *kind, uint32_t round, const struct call *call)
{
    struct store *store = root->store;
    struct key prefix = note_key(root, "%s", kind);
    struct clearing clearing = {.prefix_length = strlen(prefix.text), .round = round};
    struct cancel cancel = {.deadline = clock_now() + LAST_WORDS_SECONDS, .parent = call->cancel};
    s3ckpt_error error;
    struct call quiet = {&cancel, call->traffic, &error};
    if (store->ops->list(store, prefix.text, false, see_old_note, &clearing, &quiet) == S3CKPT_OK &&
        clearing.keys.count)
        store->ops->remove(store, (const char *const *)clearing.keys.items, clearing.keys.count, &quiet);
    for (size_t i = 0; i < clearing.keys.count; i++)
        free(clearing.keys.items[i]);
    free(clearing.keys.items);
}

double notes_slowest_poll(const s3ckpt_root *root)
{
    return 0.5 + root->options.world_size / 1000.0;
}

s3ckpt_status notes_pause(const s3ckpt_root *root, double *pause, const struct call *call)
{
    double fastest = 0.002 + root->options.world_size / 2000.0;
    *pause = MIN(MAX(*pause * 1.25, fastest), notes_slowest_poll(root));
    return cancel_sleep(call->cancel, *pause * (0.75 + random_unit() / 2), call->error);
}
