/* These functions are shared by the sources that ask an HTTP service. */
#include <string.h>

#include "base/random.h"
#include "s3/credentials/source.h"
#include "s3/reply.h"
#include "s3/retry.h"
#include "s3/text.h"

static bool is_transient(const struct http_reply *reply, struct error_reply *error_reply)
{
    parse_error_reply(error_reply, reply->body.data, reply->body.size);
    enum fault fault = fault_of(reply->outcome, reply->status, error_reply->code);
    return fault == FAULT_TRANSIENT || fault == FAULT_SLOW_DOWN;
}

s3ckpt_status search_send(struct key_search *search, const struct http_request *request, int attempts,
                          int transient_attempts, struct http_reply *reply)
{
    struct http_request bounded = *request;
    bounded.total_seconds = 3 * request->stall_seconds;
    for (int attempt = 1;; attempt++) {
        TRY(http_send(search->connections, &bounded, reply, search->call));
        /* A silent service is not asked again, since each try would cost a whole timeout. */
        bool transient = is_transient(reply, &(struct error_reply){0}) && !reply->timed_out;
        if (http_succeeded(reply) || attempt >= MAX(attempts, transient ? transient_attempts : 0))
            return S3CKPT_OK;
        TRY(cancel_sleep(search->call->cancel, (1 << MIN(attempt, 4)) * (0.07 + 0.03 * random_unit()),
                         search->call->error));
    }
}

s3ckpt_status search_refused(struct key_search *search, const char *service, const struct http_reply *reply,
                             const char *secret, const char *remedy)
{
    struct error_reply error_reply;
    /* A source that has worked before is retried, since its token file may be about to be replaced. */
    search->transient = (is_transient(reply, &error_reply) && !reply->no_server) ||
                        (search->renewing && reply->status != 403);
    if (reply->status < 300)
        return fail(search->call->error, S3CKPT_DENIED, "cannot get credentials from %s: %s. %s", service,
                    reply->problem, remedy);
    text_redact(error_reply.message, secret);
    text_redact(error_reply.message, search->found.keys.token);
    return fail(search->call->error, S3CKPT_DENIED, "cannot get credentials from %s: %d%s%s%s%s. %s", service,
                reply->status, *error_reply.code ? " " : "", error_reply.code,
                *error_reply.message ? ": " : "", error_reply.message, remedy);
}

s3ckpt_status search_parsed(struct key_search *search, const char *service, const char *flaw)
{
    if (!flaw)
        return S3CKPT_OK;
    search->transient = search->renewing;
    return fail(search->call->error, S3CKPT_DENIED, "cannot use the answer of %s: %s", service, flaw);
}

s3ckpt_status search_read_token(struct key_search *search, const char *path, struct buffer *token)
{
    s3ckpt_error *error = search->call->error;
    int number = read_small_file(path, token);
    while (token->size && (unsigned char)token->data[token->size - 1] <= ' ')
        buffer_truncate(token, token->size - 1);
    if (!number && token->size && !text_has_control(token->data))
        return S3CKPT_OK;
    search->transient = search->renewing;
    char text[128];
    return fail(error, S3CKPT_DENIED, "cannot read the token file %s: %s", path,
                number ? strerror_r(number, text, sizeof text) : "it must hold one line");
}
