#include "s3/client.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "s3/runtime.h"
#include "s3/text.h"

/* Stores refuse a signature that is 5 to 15 minutes off. */
static const int64_t SKEW_MS = INT64_C(4) * 60 * 1000;

static s3ckpt_status set_up(struct s3_client *client, const s3ckpt_s3_options *options, s3ckpt_error *error)
{
    const struct s3_settings *settings = &client->settings;
    TRY(settings_load(&client->settings, options, environ, error));
    const char *kind = bucket_unsupported_kind(&settings->endpoint, client->bucket);
    if (kind)
        return fail(error, S3CKPT_INVALID,
                    "%s is %s, which s3ckpt does not support; name a general purpose bucket, or the alias of "
                    "an access point to one",
                    client->bucket, kind);
    client->connections.settings = settings;
    client->credentials.connections = &client->connections;
    client->credentials.log = client->log;
    client->refuses_crc = client->needs_md5 = settings->no_crc_on_writes;
    client->throttle.bytes_per_second = (double)settings->options.max_bytes_per_second;
    text_print(client->route.region, sizeof client->route.region, "%s", settings->region);
    client->route.virtual_hosted =
        (settings->options.addressing == S3CKPT_ADDRESSING_VIRTUAL ||
         (settings->options.addressing == S3CKPT_ADDRESSING_AUTO && settings->endpoint.aws)) &&
        endpoint_can_host(&settings->endpoint, client->bucket);
    return S3CKPT_OK;
}

s3ckpt_status s3_open(struct s3_client **client, const char *bucket, const s3ckpt_s3_options *options,
                      struct log *log, s3ckpt_error *error)
{
    *client = NULL;
    if (!bucket_is_valid(bucket))
        return fail(
            error, S3CKPT_INVALID,
            "the bucket name is not valid: write s3://bucket/prefix, with only letters, digits, \".\", "
            "\"-\" and \"_\" in the bucket");
    TRY(runtime_start(error));
    struct s3_client *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory(error);
    text_print(made->bucket, sizeof made->bucket, "%s", bucket);
    made->process = getpid();
    made->log = log;
    s3ckpt_status status = set_up(made, options, error);
    if (status == S3CKPT_OK)
        *client = made;
    else
        s3_close(made);
    return status;
}

void s3_close(struct s3_client *client)
{
    /* Closing a TLS connection in a child would write into the parent's stream. */
    if (!client || client->process != getpid())
        return;
    connections_close(&client->connections);
    settings_free(&client->settings);
    explicit_bzero(client, sizeof *client);
    free(client);
}

struct route client_route(struct s3_client *client)
{
    LOCKED(&client->lock);
    return client->route;
}

int64_t s3_now_ms(struct s3_client *client)
{
    LOCKED(&client->lock);
    return clock_wall_ms() + client->clock_offset_ms;
}

double s3_latency_seconds(struct s3_client *client)
{
    return meter_latency(&client->small_requests);
}

unsigned s3_useful_connections(struct s3_client *client, bool writing)
{
    return writing ? client->bulk_writes.connections : client->bulk_reads.connections;
}

void s3_limit_writes(struct s3_client *client, double per_second)
{
    client->throttle.write_interval = 1 / per_second;
}

void client_note_clock(struct s3_client *client, const struct http_reply *reply)
{
    static const time_t YEAR_9999 = 253370764800;
    const char *date = http_header(reply, "date");
    time_t seconds = date ? curl_getdate(date, NULL) : -1;
    if (seconds <= 0 || seconds > YEAR_9999)
        return;
    /* The store's clock showed that second during the exchange, so the offset moves just enough to agree. */
    int64_t least = (int64_t)seconds * 1000 - reply->answered_ms;
    int64_t most = (int64_t)seconds * 1000 + 1000 - reply->sent_ms;
    LOCKED(&client->lock);
    client->clock_offset_ms = MAX(least, MIN(most, client->clock_offset_ms));
}

bool client_correct(struct s3_client *client, const struct route *used, const struct http_reply *reply,
                    const struct error_reply *error_reply)
{
    int status = reply->status;
    if (status != 301 && status != 307 && status != 400 && status != 403)
        return false;
    const char *region = http_header(reply, "x-amz-bucket-region");
    if (!region)
        region = error_reply->region;
    bool moved = region_is_valid(region) && strcmp(region, used->region) != 0 &&
                 (status < 400 || !*error_reply->code ||
                  text_among(error_reply->code, "AuthorizationHeaderMalformed InvalidRegion "
                                                "IllegalLocationConstraintException SignatureDoesNotMatch"));
    bool rehosted = !used->virtual_hosted && client->settings.options.addressing == S3CKPT_ADDRESSING_AUTO &&
                    text_among(error_reply->code, "PathStyleRequestNotAllowed SecondLevelDomainForbidden "
                                                  "PathStyleDomainForbidden InvalidPathAccess") &&
                    endpoint_can_host(&client->settings.endpoint, client->bucket);

    pthread_mutex_lock(&client->lock);
    int64_t offset = client->clock_offset_ms;
    bool skewed = llabs(offset - used->signing_offset_ms) >
                  (strcmp(error_reply->code, "RequestTimeTooSkewed") == 0 ? 2000 : SKEW_MS);
    if (moved)
        text_print(client->route.region, sizeof client->route.region, "%s", region);
    if (skewed)
        client->route.signing_offset_ms = offset;
    client->route.virtual_hosted |= rehosted;
    pthread_mutex_unlock(&client->lock);

    if (moved)
        log_print(client->log, S3CKPT_LOG_INFO, "bucket %s is in region %s", client->bucket, region);
    if (skewed)
        log_print(client->log, S3CKPT_LOG_INFO, "signing by the store's clock, which is %+.0f s from ours",
                  (double)offset / 1000);
    if (rehosted)
        log_print(client->log, S3CKPT_LOG_INFO, "the store wants the bucket in the host name");
    return moved || skewed || rehosted;
}

void s3_describe(struct s3_client *client, struct s3_facts *facts)
{
    pthread_mutex_lock(&client->lock);
    struct route route = client->route;
    *facts = (struct s3_facts){.tls = client->settings.endpoint.tls,
                               .virtual_hosted = route.virtual_hosted,
                               .answered = client->answered,
                               .sends_md5 = client->needs_md5,
                               .clock_offset_ms = client->clock_offset_ms};
    pthread_mutex_unlock(&client->lock);
    SCOPED(url_free) struct url url = {0};
    url_build(&url, &(struct url_spec){
                        .endpoint = &client->settings.endpoint, .service = "s3", .region = route.region});
    buffer_truncate(&url.text, url.text.size - 1);
    text_print(facts->endpoint, sizeof facts->endpoint, "%s", buffer_text(&url.text));
    text_print(facts->region, sizeof facts->region, "%s", route.region);
    credentials_describe(&client->credentials, facts->credentials, sizeof facts->credentials,
                         &facts->credentials_lapse);
}

s3ckpt_status s3_authenticate(struct s3_client *client, const struct call *call)
{
    struct keys keys;
    bool transient;
    TRY(runtime_enter(call->error));
    s3ckpt_status status = credentials_get(&client->credentials, s3_now_ms(client), &keys, &transient, call);
    runtime_leave();
    return status;
}
