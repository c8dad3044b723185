#include "ranks/notes.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "codec/crc32c.h"
#include "format/wire.h"
#include "ranks/heartbeat.h"
#include "store/deletion.h"

#define NOTE_LIMIT (64 * MIB)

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

s3ckpt_status note_post(struct ranks *ranks, const char *key, const s3ckpt_error *verdict, const void *data,
                        size_t size, const struct call *call)
{
    SCOPED(buffer_free) struct buffer body = {0};
    wire_put_bytes(&body, verdict, verdict ? sizeof *verdict : 0);
    wire_put_bytes(&body, data, size);
    wire_put(&body, crc32c(0, body.data, body.size));
    return body.failed ? fail_memory(call->error)
                       : store_put_bytes(ranks->store, key, body.data, body.size, call);
}

void note_post_failure(struct ranks *ranks, const char *key, const s3ckpt_error *failure)
{
    const struct call *brief = BRIEF_CALL(TIDY_UP_SECONDS, NULL, NULL);
    if (note_post(ranks, key, failure, NULL, 0, brief) != S3CKPT_OK)
        log_print(ranks->log, S3CKPT_LOG_INFO, "the other ranks could not be told of the failure: %s",
                  brief->error->message);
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

s3ckpt_status note_read(struct ranks *ranks, const char *key, struct note *note, const struct call *call)
{
    SCOPED(buffer_free) struct buffer body = {0};
    note->found = false;
    s3ckpt_status status = ranks->store->ops->load(ranks->store, key, NOTE_LIMIT, &body, call);
    if (!status)
        parse_note(&body, note);
    if (note->data.failed)
        return fail_memory(call->error);
    return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
}

s3ckpt_status note_await(struct ranks *ranks, const char *key, int rank, struct note *note,
                         const struct call *call)
{
    SCOPED(liveness_end) struct liveness liveness = {0};
    TRY(liveness_begin(&liveness, ranks, rank, 1, call->error));
    for (double pause = 0;;) {
        TRY(note_read(ranks, key, note, call));
        if (note->found)
            return S3CKPT_OK;
        TRY(liveness_check(&liveness, call));
        TRY(notes_pause(ranks, &pause, call));
    }
}

struct clearing {
    size_t prefix_length;
    uint32_t round;
    struct deletion old;
};

static s3ckpt_status see_old_note(void *user, const struct store_item *item, s3ckpt_error *error)
{
    struct clearing *clearing = user;
    char *rest;
    unsigned long round = strtoul(item->key + clearing->prefix_length, &rest, 16);
    (void)error;
    if (round < clearing->round || (round == clearing->round && *rest == '/'))
        deletion_add(&clearing->old, item->key);
    return S3CKPT_OK;
}

void notes_clear(struct ranks *ranks, const char *kind, uint32_t round, const struct call *call)
{
    struct key prefix = note_key(ranks, "%s", kind);
    struct clearing clearing = {.prefix_length = strlen(prefix.text), .round = round};
    const struct call *brief = BRIEF_CALL(TIDY_UP_SECONDS, call->cancel, call->traffic);
    ranks->store->ops->list(ranks->store, prefix.text, false, see_old_note, &clearing, brief);
    deletion_run(&clearing.old, ranks->store, brief);
}

static double slowest_poll(int pollers)
{
    return 0.5 + pollers / 1000.0;
}

double notes_slowest_poll(const struct ranks *ranks)
{
    return slowest_poll(ranks->world_size);
}

s3ckpt_status notes_pause(const struct ranks *ranks, double *pause, const struct call *call)
{
    /* The coordinator polls alone, so it need not slow down as the ranks grow. */
    int pollers = is_coordinator(ranks) ? 1 : ranks->world_size;
    *pause = MIN(MAX(*pause * 1.25, 0.002 + pollers / 2000.0), slowest_poll(pollers));
    return cancel_sleep(call->cancel, *pause * (0.75 + random_unit() / 2), call->error);
}
