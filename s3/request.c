#include "s3/request.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "s3/runtime.h"
#include "s3/text.h"

static const double MISTYPED_RETRY_SECONDS = 2;
static const double SLOW_REPLY_FACTOR = 4;
/*
 * No request is a straggler before it lags by so many seconds. A ranged read loses no bytes by being dropped.
 * AWS advises 2 seconds where nothing else is known.
 */
static const double RANGE_PATIENCE = 0.5, USUAL_PATIENCE = 1, FIRST_PATIENCE = 2;
/* Larger bodies go unsigned, since SHA-256 is many times slower than the CRC32C that guards them. */
enum { SIGNED_BODY_LIMIT = 1 << 20, EXPECT_CONTINUE_ABOVE = 64 << 10 };

struct attempts {
    struct request *request;
    struct keys keys;
    struct route route;
    struct retries retries;
    double began; /* The last attempt got its turn at this time. */
    unsigned stalls;
    bool straggled; /* An attempt was dropped for being slow, which happens only once. */
    char last_failure[S3_MAX_KEY + 640];
    bool broke;        /* A connection broke, perhaps because the store refused a body in mid-upload. */
    bool without_keys; /* The last attempt found no credentials, and said so in the call's error. */
};

enum fault request_malformed(struct request *request, const char *flaw)
{
    request->flaw = flaw;
    return flaw ? FAULT_MALFORMED : FAULT_NONE;
}

bool request_failed_with(const struct request *request, const char *codes)
{
    return request->fault != FAULT_NONE && text_among(request->error_reply.code, codes);
}

bool request_unsupported(const struct request *request)
{
    int status = request->reply.status;
    return request->fault == FAULT_FINAL &&
           (status == 501 || status == 405 || (status == 400 && !*request->error_reply.code) ||
            request_failed_with(request,
                                "NotImplemented InvalidArgument InvalidRequest BadRequest MalformedXML "
                                "UnsupportedHeader UnsupportedArgument MissingContentMD5"));
}

bool request_refused_checksum(const struct request *request)
{
    return request_unsupported(request) || request_failed_with(request, "SignatureDoesNotMatch") ||
           (request->fault == FAULT_CHECKSUM && *request->error_reply.code);
}

struct request request_new(struct s3_client *client, const char *operation, const char *permission,
                           const char *method, const char *key, const struct call *call)
{
    return (struct request){.client = client,
                            .call = call,
                            .operation = operation,
                            .permission = permission,
                            .method = method,
                            .key = key};
}

static bool is_read(const struct request *request)
{
    return text_among(request->method, "GET HEAD");
}

/* A stall doubles the wait, so that a store that is only slow still succeeds. */
static double stall_seconds(const struct attempts *run)
{
    double seconds = run->request->client->settings.options.stall_seconds * (1U << MIN(run->stalls, 2));
    return run->request->slow_reply ? seconds * SLOW_REPLY_FACTOR : seconds;
}

static bool sign(const struct attempts *run, struct url *url, struct buffer *headers)
{
    const struct request *request = run->request;
    const struct s3_body *body = request->body;
    char hash[SHA256_HEX_SIZE] = UNSIGNED_PAYLOAD;
    if ((!body || (!body->bulk && body->size <= SIGNED_BODY_LIMIT)) &&
        !digest_sha256(hash, body ? body->spans : NULL, body ? body->span_count : 0))
        return false;
    return url_build(url, &(struct url_spec){.endpoint = &request->client->settings.endpoint,
                                             .service = "s3",
                                             .region = run->route.region,
                                             .bucket = request->client->bucket,
                                             .virtual_hosted = run->route.virtual_hosted,
                                             .key = request->key,
                                             .query = &request->query}) &&
           sign_request(headers, &(struct signing){.method = request->method,
                                                   .host = url->host.data,
                                                   .path = url->path.data,
                                                   .query = buffer_text(&url->query),
                                                   .headers = &request->headers,
                                                   .payload_hash = hash,
                                                   .region = run->route.region,
                                                   .service = "s3",
                                                   .keys = &run->keys,
                                                   .now_ms = clock_wall_ms() + run->route.signing_offset_ms});
}

/*
 * Most small writes have no meter, and so are never dropped for being slow. The dropped one might still land,
 * and undo a later write or delete of its key.
 */
static s3ckpt_status send_metered(const struct attempts *run, struct http_request http)
{
    struct request *request = run->request;
    struct s3_client *client = request->client;
    struct http_reply *reply = &request->reply;
    bool read = is_read(request);
    if (!read && !request->bulk && !request->repeatable)
        return http_send(&client->connections, &http, reply, request->call);
    double patience = request->bulk && read ? RANGE_PATIENCE : USUAL_PATIENCE;
    struct metered metered = {.meter = !request->bulk ? &client->small_requests
                                       : read         ? &client->bulk_reads
                                                      : &client->bulk_writes,
                              .least_patience = run->straggled ? INFINITY : patience,
                              .first_patience = request->key && !request->body ? FIRST_PATIENCE : INFINITY};
    http.metered = &metered;
    meter_begin(&metered, clock_now());
    s3ckpt_status status = http_send(&client->connections, &http, reply, request->call);
    bool succeeded = status == S3CKPT_OK && http_succeeded(reply);
    meter_end(&metered, clock_now(), succeeded ? reply->bytes_moved : 0, reply->wait_seconds);
    return status;
}

static s3ckpt_status transmit(struct attempts *run)
{
    struct request *request = run->request;
    struct s3_client *client = request->client;
    const struct s3_body *body = request->body;
    struct url url = {0};
    struct buffer headers = {0};
    s3ckpt_status status = sign(run, &url, &headers) ? S3CKPT_OK : fail_memory(request->call->error);
    if (status == S3CKPT_OK) {
        struct http_request http = {.method = request->method,
                                    .url = url.text.data,
                                    .headers = headers.data,
                                    .spans = body ? body->spans : NULL,
                                    .span_count = body ? body->span_count : 0,
                                    .expect_continue =
                                        run->broke && body && body->size > EXPECT_CONTINUE_ABOVE,
                                    .limit = request->limit,
                                    .receive = request->receive,
                                    .user = request,
                                    .stall_seconds = stall_seconds(run)};
        /* Only bulk data counts toward the bandwidth cap, and only objects have no time limit. */
        if (request->bulk)
            http.throttle = &client->throttle;
        else if (!request->receive && (!body || body->size <= SIGNED_BODY_LIMIT))
            http.total_seconds = MAX(client->settings.options.retry_seconds, 2 * http.stall_seconds);
        if (request->call->traffic) {
            request->call->traffic->requests++;
            request->call->traffic->retries += request->attempts > 0;
        }
        request->attempts++;
        status = send_metered(run, http);
    }
    url_free(&url);
    buffer_free(&headers);
    return status;
}

static bool read_error_reply(struct attempts *run)
{
    struct error_reply *error_reply = &run->request->error_reply;
    const struct http_reply *reply = &run->request->reply;
    bool found = parse_error_reply(error_reply, reply->body.data, reply->body.size);
    if (!*error_reply->request_id)
        text_copy_clean(error_reply->request_id, sizeof error_reply->request_id,
                        http_header(reply, "x-amz-request-id"));
    text_redact(error_reply->message, run->keys.secret);
    text_redact(error_reply->message, run->keys.token);
    return found;
}

static enum fault classify(struct attempts *run)
{
    struct request *request = run->request;
    struct s3_client *client = request->client;
    const struct http_reply *reply = &request->reply;
    bool has_error = read_error_reply(run);
    if (reply->bytes_moved)
        client->reached = true;
    const char *version = http_header(reply, "x-amz-version-id");
    if (version && *version)
        client->saw_versions = true;
    /* A proxy may replace MinIO's name, but passes on the header for browsers that it adds to every reply. */
    const char *server = http_header(reply, "server");
    if ((server && text_starts(server, "MinIO")) || http_header(reply, "x-xss-protection"))
        client->like_minio = true;
    /* A bare 5xx may come from a gateway with nothing behind it. */
    if (reply->status && (reply->status < 500 || has_error)) {
        client->answered = true;
        client_note_clock(client, reply);
    }
    if (!has_error && (http_succeeded(reply) || reply->outcome == HTTP_STOPPED))
        return request->accept ? request->accept(request) : FAULT_NONE;
    if (client_correct(client, &run->route, reply, &request->error_reply))
        return FAULT_CORRECTED;
    return fault_of(reply->outcome, reply->status, request->error_reply.code);
}

static s3ckpt_status attempt(struct attempts *run)
{
    struct request *request = run->request;
    struct s3_client *client = request->client;
    bool transient = false;
    s3ckpt_status status =
        credentials_get(&client->credentials, s3_now_ms(client), &run->keys, &transient, request->call);
    run->without_keys = status != S3CKPT_OK;
    if (run->without_keys) {
        request->fault = transient ? FAULT_TRANSIENT : FAULT_FINAL;
        return transient ? S3CKPT_OK : status;
    }
    run->route = client_route(client);
    if (request->prepare)
        request->prepare(request);
    status = transmit(run);
    const struct http_reply *reply = &request->reply;
    if (status == S3CKPT_OK && request->final_status == S3CKPT_OK)
        request->fault = classify(run);
    request->in_doubt |=
        reply->resent || (request->fault != FAULT_NONE && reply->outcome != HTTP_UNREACHABLE &&
                          (reply->status < 300 || reply->status >= 500 || reply->status == 408));
    run->stalls += reply->outcome == HTTP_STALLED;
    run->broke |= reply->outcome == HTTP_BROKEN;
    run->straggled |= reply->outcome == HTTP_STRAGGLING;
    if (request->fault == FAULT_CREDENTIALS) {
        status =
            credentials_renew(&client->credentials, s3_now_ms(client), &run->keys, &transient, request->call);
        if (status == S3CKPT_OK || transient)
            request->fault = status == S3CKPT_OK ? FAULT_CORRECTED : FAULT_TRANSIENT;
        status = cancel_check(request->call->cancel, request->call->error);
    }
    return request->final_status != S3CKPT_OK ? request->final_status : status;
}

static void count_throttled(const struct request *request, double since)
{
    if (request->bulk && request->call->traffic)
        request->call->traffic->throttled_micros += (uint64_t)((clock_now() - since) * 1e6);
}

static s3ckpt_status attempt_in_turn(struct attempts *run)
{
    struct request *request = run->request;
    struct throttle *throttle = &request->client->throttle;
    http_reply_free(&request->reply);
    request->error_reply = (struct error_reply){0};
    request->flaw = NULL;
    request->progressed = false;
    request->fault = FAULT_TRANSIENT;
    unsigned round = 0;
    double queued = clock_now();
    if (!is_read(request))
        TRY(throttle_write(throttle, request->bulk, request->call));
    if (request->bulk)
        TRY(throttle_enter(throttle, &round, request->call));
    count_throttled(request, queued);
    run->began = clock_now();
    s3ckpt_status status = runtime_enter(request->call->error);
    if (status == S3CKPT_OK) {
        status = attempt(run);
        runtime_leave();
    }
    if (request->bulk)
        throttle_leave(throttle, round,
                       request->fault == FAULT_NONE        ? PRESSURE_ACCEPTED
                       : request->fault == FAULT_SLOW_DOWN ? PRESSURE_REFUSED
                                                           : PRESSURE_UNKNOWN);
    return status;
}

/* If there has never been a server at the endpoint, its address is more likely mistyped than it is down. */
static bool seems_mistyped(const struct request *request)
{
    return request->reply.no_server && !request->client->reached;
}

/* An attempt can hang past the end of an outage, so the retry window goes by when each attempt began. */
static double next_delay(struct attempts *run, double began)
{
    const struct request *request = run->request;
    struct s3_client *client = request->client;
    if (request->progressed)
        run->retries = (struct retries){0};
    uint64_t retry_after = 0;
    const char *rest = text_number(http_header(&request->reply, "retry-after"), &retry_after);
    double window = client->settings.options.retry_seconds;
    bool mistyped = seems_mistyped(request);
    return retry_delay(
        &run->retries, request->fault,
        &(struct retry_inputs){.now = mistyped ? clock_now() : began,
                               .window = mistyped ? MIN(window, MISTYPED_RETRY_SECONDS) : window,
                               .retry_after = rest && !*rest ? (double)retry_after : 0,
                               .jitter = random_unit()});
}

static void note_retry(struct attempts *run, double delay)
{
    enum { WARN_AT_FAILURE = 8 };
    const struct request *request = run->request;
    const struct http_reply *reply = &request->reply;
    char status[128];
    text_print(status, sizeof status, "%d %s", reply->status, request->error_reply.code);
    const char *problem = request->flaw ? request->flaw : *reply->problem ? reply->problem : status;
    text_print(run->last_failure, sizeof run->last_failure, "%s of s3://%s/%s: %s", request->operation,
               request->client->bucket, request_subject(request),
               run->without_keys ? "the source of credentials keeps failing" : problem);
    bool silent_from_start = reply->timed_out && !request->client->answered;
    bool lasting = (run->retries.failures == WARN_AT_FAILURE || silent_from_start) &&
                   !seems_mistyped(request) && !atomic_exchange(&request->client->outage_reported, true);
    log_print(request->client->log, lasting ? S3CKPT_LOG_WARNING : S3CKPT_LOG_DEBUG,
              "%s; trying again in %.2f s", run->last_failure, delay);
}

static s3ckpt_status repeat(struct attempts *run)
{
    struct request *request = run->request;
    const struct call *call = request->call;
    double start = clock_now();
    for (;;) {
        TRY(cancel_check(call->cancel, call->error));
        double began = clock_now();
        TRY(attempt_in_turn(run));
        if (request->fault == FAULT_NONE)
            return S3CKPT_OK;
        double delay = next_delay(run, began);
        if (delay < 0)
            return run->without_keys ? S3CKPT_DENIED : request_explain(request, clock_now() - start);
        note_retry(run, delay);
        TRY(cancel_sleep(call->cancel, delay, call->error));
        if (request->fault == FAULT_SLOW_DOWN)
            count_throttled(request, run->began);
    }
}

s3ckpt_status request_run(struct request *request)
{
    s3ckpt_error *error = request->call->error;
    if (request->client->process != getpid())
        return fail(error, S3CKPT_INVALID, "this root was opened before a fork; open another in the child");
    struct attempts run = {.request = request};
    if (request->client->settings.options.requester_pays)
        fields_set(&request->headers, "x-amz-request-payer", "requester");
    request->fault = FAULT_NONE;
    s3ckpt_status status = repeat(&run);
    if (status == S3CKPT_OK && run.retries.failures)
        request->client->outage_reported = false;
    if (status == S3CKPT_TIMEOUT && *run.last_failure)
        error_append(error, " while retrying %s", run.last_failure);
    return status;
}

s3ckpt_status request_finish(struct request *request, const char *harmless)
{
    s3ckpt_status status = request_run(request);
    http_reply_free(&request->reply);
    return request_failed_with(request, harmless) ? S3CKPT_OK : status;
}

const char *request_subject(const struct request *request)
{
    return request->key ? request->key : request->prefix ? request->prefix : "";
}
