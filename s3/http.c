#include "s3/http.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/size.h"
#include "s3/endpoint.h"
#include "s3/runtime.h"
#include "s3/text.h"

enum { HEADER_LIMIT = 64 << 10, ERROR_BODY_LIMIT = 64 << 10 };
static const double LOOKUP_SECONDS = 0.25;

struct exchange {
    const struct http_request *request;
    struct http_reply *reply;
    const struct call *call;
    struct connection *connection;
    s3ckpt_status status;
    size_t span, span_offset; /* These locate the next byte to send. */
    size_t header_bytes;
    int starts;
    double started;
};

static bool give_up(struct exchange *exchange, enum http_outcome outcome, const char *problem)
{
    exchange->reply->outcome = outcome;
    text_copy_clean(exchange->reply->problem, sizeof exchange->reply->problem, problem);
    return false;
}

static bool pace(struct exchange *exchange, size_t bytes)
{
    exchange->reply->bytes_moved += bytes;
    fork_unblock();
    if (exchange->request->throttle)
        exchange->status = throttle_pace(exchange->request->throttle, bytes, exchange->call);
    fork_block();
    return exchange->status == S3CKPT_OK;
}

static size_t on_send(char *to, size_t unit, size_t count, void *user)
{
    struct exchange *exchange = user;
    const struct http_request *request = exchange->request;
    size_t room = request->throttle ? throttle_portion(request->throttle, unit * count) : unit * count;
    size_t filled = 0;
    while (filled < room && exchange->span < request->span_count) {
        const struct iovec *span = &request->spans[exchange->span];
        size_t size = MIN(room - filled, span->iov_len - exchange->span_offset);
        if (size)
            memcpy(to + filled, (const char *)span->iov_base + exchange->span_offset, size);
        filled += size;
        exchange->span_offset += size;
        if (exchange->span_offset == span->iov_len) {
            exchange->span++;
            exchange->span_offset = 0;
        }
    }
    return pace(exchange, filled) ? filled : CURL_READFUNC_ABORT;
}

static int on_rewind(void *user, curl_off_t offset, int origin)
{
    struct exchange *exchange = user;
    if (offset != 0 || origin != SEEK_SET)
        return CURL_SEEKFUNC_FAIL;
    exchange->span = exchange->span_offset = 0;
    return CURL_SEEKFUNC_OK;
}

static void append_trimmed(struct buffer *to, const char *start, const char *end)
{
    while (start < end && (unsigned char)*start <= ' ')
        start++;
    while (start < end && (unsigned char)end[-1] <= ' ')
        end--;
    buffer_append(to, start, strnlen(start, (size_t)(end - start)));
    buffer_append(to, "", 1);
}

static size_t on_header(char *line, size_t unit, size_t count, void *user)
{
    struct exchange *exchange = user;
    struct http_reply *reply = exchange->reply;
    size_t size = unit * count;
    reply->bytes_moved += size;
    exchange->header_bytes += size;
    if (exchange->header_bytes > HEADER_LIMIT)
        return give_up(exchange, HTTP_TOO_LONG, "the reply's headers are too long");
    const char *colon = memchr(line, ':', size);
    if (size > 5 && memcmp(line, "HTTP/", 5) == 0) {
        long status = 0;
        curl_easy_getinfo(exchange->connection->easy, CURLINFO_RESPONSE_CODE, &status);
        reply->status = status >= 200 ? (int)status : 0;
        reply->answered_ms = clock_wall_ms();
        reply->wait_seconds = clock_now() - exchange->started;
        buffer_truncate(&reply->headers, 0);
    } else if (colon) {
        append_trimmed(&reply->headers, line, colon);
        append_trimmed(&reply->headers, colon + 1, line + size);
    }
    return reply->headers.failed ? 0 : size;
}

static size_t on_body(char *data, size_t unit, size_t count, void *user)
{
    struct exchange *exchange = user;
    const struct http_request *request = exchange->request;
    struct http_reply *reply = exchange->reply;
    size_t size = unit * count;
    if (!pace(exchange, size))
        return 0;
    bool success = reply->status / 100 == 2;
    if (success && request->receive) {
        fork_unblock();
        bool taken = request->receive(request->user, data, size);
        fork_block();
        return taken ? size : give_up(exchange, HTTP_STOPPED, "the reply was not read to its end");
    }
    if (size > (success && request->limit ? request->limit : ERROR_BODY_LIMIT) - reply->body.size)
        return give_up(exchange, HTTP_TOO_LONG, "the reply is too long");
    buffer_append(&reply->body, data, size);
    return reply->body.failed ? 0 : size;
}

// NOLINTNEXTLINE(readability-non-const-parameter): libcurl fixes the signature
static int on_start(void *user, char *remote, char *local, int remote_port, int local_port)
{
    (void)remote, (void)local, (void)remote_port, (void)local_port;
    struct exchange *exchange = user;
    exchange->started = clock_now();
    exchange->reply->resent = ++exchange->starts > 1;
    exchange->reply->bytes_moved++; /* This stands for the handshake and the headers. */
    return CURL_PREREQFUNC_OK;
}

static struct curl_slist *header_list(const struct http_request *request)
{
    struct curl_slist *list =
        curl_slist_append(NULL, request->expect_continue ? "Expect: 100-continue" : "Expect:");
    for (const char *line = request->headers; list && line && *line;) {
        size_t length = strcspn(line, "\n");
        char *copy = strndup(line, length);
        if (!copy || !curl_slist_append(list, copy)) {
            curl_slist_free_all(list);
            list = NULL;
        }
        free(copy);
        line += length + (line[length] == '\n');
    }
    return list;
}

static const char *proxy_for(const struct s3_settings *settings, const struct http_request *request)
{
    const char *proxy = text_starts(request->url, "https:") ? settings->https_proxy : settings->http_proxy;
    return proxy && !request->direct && !no_proxy_names(settings->no_proxy, request->url) ? proxy : "";
}

static bool configure(struct exchange *exchange, const char *proxy, struct curl_slist *headers)
{
    const struct http_request *request = exchange->request;
    CURL *easy = exchange->connection->easy;
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, on_start);
    curl_easy_setopt(easy, CURLOPT_PREREQDATA, exchange);
    /* This leaves time to try a host's next address before the exchange counts as stalled. */
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, (long)(MIN(request->stall_seconds, 3600) * 1000) + 1);
    if (text_among(request->method, "PUT POST")) {
        curl_off_t size = 0;
        for (size_t i = 0; i < request->span_count; i++)
            size += (curl_off_t)request->spans[i].iov_len;
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, size);
        curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_send);
        curl_easy_setopt(easy, CURLOPT_READDATA, exchange);
        curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, on_rewind);
        curl_easy_setopt(easy, CURLOPT_SEEKDATA, exchange);
    } else if (strcmp(request->method, "HEAD") == 0) {
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    }
    return curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method) == CURLE_OK &&
           curl_easy_setopt(easy, CURLOPT_URL, request->url) == CURLE_OK &&
           curl_easy_setopt(easy, CURLOPT_PROXY, proxy) == CURLE_OK;
}

static CURLcode await_sockets(CURLM *multi)
{
    int milliseconds = (int)(CANCEL_POLL_SECONDS * 1000);
    return curl_multi_poll(multi, NULL, 0, milliseconds, NULL) == CURLM_OK ? CURLE_OK : CURLE_RECV_ERROR;
}

/* Between two steps of a transfer, it may be cancelled and the process may fork. */
static CURLcode pause_transfer(struct exchange *exchange)
{
    const struct call *call = exchange->call;
    fork_unblock();
    exchange->status = cancel_check(call->cancel, call->error);
    if (exchange->status == S3CKPT_OK)
        exchange->status = runtime_check(call->error);
    CURLcode code = exchange->status ? CURLE_ABORTED_BY_CALLBACK : await_sockets(exchange->connection->multi);
    fork_block();
    return code;
}

/* Runs the transfer in short steps, since a cancel could not interrupt libcurl's own loop. */
static CURLcode drive(struct exchange *exchange)
{
    const struct http_request *request = exchange->request;
    struct http_reply *reply = exchange->reply;
    CURLM *multi = exchange->connection->multi;
    double start = clock_now(), last_move = start, now = start;
    uint64_t backlog = 0;
    for (;;) {
        int running;
        /* Time in which this thread did not run, or ran callbacks, is not the network's fault. */
        double waited = MIN(clock_now() - now, 2 * CANCEL_POLL_SECONDS);
        uint64_t before = reply->bytes_moved;
        if (curl_multi_perform(multi, &running) != CURLM_OK)
            return CURLE_OUT_OF_MEMORY;
        if (!running) {
            const CURLMsg *message = curl_multi_info_read(multi, &(int){0});
            return message ? message->data.result : CURLE_RECV_ERROR;
        }
        now = clock_now();
        uint64_t moved = reply->bytes_moved - before;
        if (!moved) {
            /* On a slow link, the kernel is still sending seconds after libcurl has handed it the body. */
            uint64_t left = connection_backlog(exchange->connection);
            moved = MAX(left, backlog) - MIN(left, backlog);
            backlog = left;
        }
        if (moved)
            last_move = now;
        if (request->metered && meter_observe(request->metered, waited, moved)) {
            give_up(exchange, HTTP_STRAGGLING, "it was much slower than others");
            return CURLE_ABORTED_BY_CALLBACK;
        }
        if (now - last_move > request->stall_seconds ||
            (request->total_seconds > 0 && now - start > request->total_seconds)) {
            reply->outcome = exchange->starts ? HTTP_STALLED : HTTP_UNREACHABLE;
            bool silent = now - last_move > request->stall_seconds;
            text_print(reply->problem, sizeof reply->problem, "%s %.3g s",
                       silent ? "no byte moved for" : "no whole reply after",
                       now - (silent ? last_move : start));
            return CURLE_OPERATION_TIMEDOUT;
        }
        /* libcurl's lookup thread takes locks of libc, so forks stay blocked during a usual lookup. */
        bool looking_up = now - exchange->connection->lookup_began < LOOKUP_SECONDS;
        CURLcode code = looking_up ? await_sockets(multi) : pause_transfer(exchange);
        if (code != CURLE_OK)
            return code;
    }
}

static enum http_outcome outcome_of(const struct exchange *exchange, CURLcode code)
{
    long tunnel = 0;
    curl_easy_getinfo(exchange->connection->easy, CURLINFO_HTTP_CONNECTCODE, &tunnel);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return HTTP_UNTRUSTED;
    if (code == CURLE_URL_MALFORMAT || tunnel == 403 || tunnel == 407)
        return HTTP_BAD_SETTING;
    return exchange->starts ? HTTP_BROKEN : HTTP_UNREACHABLE;
}

static bool found_no_server(CURL *easy, CURLcode code, const char *detail)
{
    long number = 0;
    curl_easy_getinfo(easy, CURLINFO_OS_ERRNO, &number);
    return code == CURLE_COULDNT_RESOLVE_HOST || code == CURLE_COULDNT_RESOLVE_PROXY ||
           (code == CURLE_COULDNT_CONNECT && number == ECONNREFUSED) ||
           (code == CURLE_SSL_CONNECT_ERROR && strstr(detail, "wrong version number"));
}

static CURLcode transfer(struct exchange *exchange)
{
    struct connection *connection = exchange->connection;
    if (curl_multi_add_handle(connection->multi, connection->easy) != CURLM_OK)
        return CURLE_OUT_OF_MEMORY;
    CURLcode code = drive(exchange);
    if (code != CURLE_OK)
        connection_abort(connection);
    curl_multi_remove_handle(connection->multi, connection->easy);
    return code;
}

static void perform(struct exchange *exchange, const char *proxy, struct curl_slist *headers)
{
    struct connection *connection = exchange->connection;
    struct http_reply *reply = exchange->reply;
    char detail[CURL_ERROR_SIZE] = "";
    CURLcode code = CURLE_OUT_OF_MEMORY;
    curl_easy_setopt(connection->easy, CURLOPT_ERRORBUFFER, detail);
    if (!*proxy)
        connection_aim(connection, exchange->request->url);
    if (configure(exchange, proxy, headers))
        code = transfer(exchange);
    if (connection_looked_up(connection) && code == CURLE_COULDNT_CONNECT) {
        exchange->span = exchange->span_offset = 0;
        code = transfer(exchange);
    }
    curl_easy_setopt(connection->easy, CURLOPT_ERRORBUFFER, NULL);
    reply->timed_out = code == CURLE_OPERATION_TIMEDOUT;
    reply->no_server = found_no_server(connection->easy, code, detail);
    if (code == CURLE_OUT_OF_MEMORY || reply->headers.failed || reply->body.failed)
        exchange->status = fail_memory(exchange->call->error);
    /* libcurl quotes a proxy setting that it cannot parse, password and all. */
    if (strchr(proxy, '@') && strstr(detail, "roxy") && strchr(detail, '\''))
        text_print(detail, sizeof detail, "the proxy setting is not a usable URL");
    if (code != CURLE_OK && reply->outcome == HTTP_COMPLETE)
        give_up(exchange, outcome_of(exchange, code), *detail ? detail : curl_easy_strerror(code));
    else if (code == CURLE_OK && !reply->status)
        give_up(exchange, HTTP_BROKEN, "the connection closed before the reply");
}

s3ckpt_status http_send(struct connections *pool, const struct http_request *request,
                        struct http_reply *reply, const struct call *call)
{
    http_reply_free(reply);
    reply->sent_ms = clock_wall_ms();
    struct pipe_guard guard;
    pipe_guard_begin(&guard);
    fork_block();
    struct curl_slist *headers = header_list(request);
    struct exchange exchange = {
        .request = request, .reply = reply, .call = call, .connection = connection_take(pool)};
    if (headers && exchange.connection)
        perform(&exchange, proxy_for(pool->settings, request), headers);
    else
        exchange.status = fail_memory(call->error);
    /* After a 5xx, another of the endpoint's addresses may do better. */
    if (exchange.connection)
        connection_give(pool, exchange.connection,
                        exchange.status == S3CKPT_OK && reply->outcome == HTTP_COMPLETE &&
                            reply->status < 500);
    curl_slist_free_all(headers);
    fork_unblock();
    pipe_guard_end(&guard);
    return exchange.status;
}

const char *http_header(const struct http_reply *reply, const char *name)
{
    for (size_t at = 0; !reply->headers.failed && at < reply->headers.size;) {
        const char *found = reply->headers.data + at, *value = found + strlen(found) + 1;
        if (strcasecmp(found, name) == 0)
            return value;
        at += strlen(found) + strlen(value) + 2;
    }
    return NULL;
}

bool http_succeeded(const struct http_reply *reply)
{
    return reply->outcome == HTTP_COMPLETE && reply->status / 100 == 2;
}

void http_reply_free(struct http_reply *reply)
{
    buffer_free(&reply->headers);
    buffer_free(&reply->body);
    *reply = (struct http_reply){0};
}
