#include "s3/endpoint.h"

#include <arpa/inet.h>
#include <string.h>
#include <strings.h>

#include "base/size.h"
#include "s3/text.h"

#define LOWER_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"
#define ALPHANUMERIC LOWER_AND_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* These are AWS's separate clouds. The last one takes every other region. */
static const struct aws_partition {
    const char *region_prefix, *global_name, *home_region, *domain, *dualstack_domain;
} PARTITIONS[] = {
    {"cn-", "aws-cn-global", "cn-northwest-1", "amazonaws.com.cn", "api.amazonwebservices.com.cn"},
    {"eusc-", "aws-eusc-global", "eusc-de-east-1", "amazonaws.eu", "api.amazonwebservices.eu"},
    {"us-gov-", "aws-us-gov-global", "us-gov-west-1", "amazonaws.com", "api.aws"},
    {"us-iso-", "aws-iso-global", "us-iso-east-1", "c2s.ic.gov", "api.aws.ic.gov"},
    {"us-isob-", "aws-iso-b-global", "us-isob-east-1", "sc2s.sgov.gov", "api.aws.scloud"},
    {"eu-isoe-", "aws-iso-e-global", "eu-isoe-west-1", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"},
    {"us-isof-", "aws-iso-f-global", "us-isof-south-1", "csp.hci.ic.gov", "api.aws.hci.ic.gov"},
    {"", "aws-global", "us-east-1", "amazonaws.com", "api.aws"}};

static bool made_of(const char *text, const char *allowed)
{
    return *text && !text[strspn(text, allowed)];
}

/* Returns the length of a host without its port. */
static size_t name_length(const char *host)
{
    if (*host != '[')
        return strspn(host, ALPHANUMERIC "-._");
    size_t length = 1 + strspn(host + 1, "0123456789abcdefABCDEF:.");
    return host[length] == ']' ? length + 1 : 0;
}

const char *endpoint_parse(struct endpoint *endpoint, const char *url)
{
    *endpoint = (struct endpoint){.tls = strncasecmp(url, "https://", 8) == 0};
    if (!endpoint->tls && strncasecmp(url, "http://", 7) != 0)
        return "it must start with http:// or https://";
    const char *host = strstr(url, "//") + 2;
    if (strchr(host, '@'))
        return "it must not hold a user name or password";
    size_t length = name_length(host);
    const char *path = host + length;
    uint64_t port = endpoint->tls ? 443 : 80, usual = port;
    if (*path == ':')
        path = text_number(path + 1, &port);
    if (!length || length > 253 || !path || !port || port > 65535 || (*path && *path != '/'))
        return "its host or port is not valid";
    text_print(endpoint->host, sizeof endpoint->host, "%.*s", (int)length, host);
    if (port != usual)
        text_print(endpoint->host + length, sizeof endpoint->host - length, ":%u", (unsigned)port);
    if ((*path && !made_of(path, ALPHANUMERIC "-._~/%")) ||
        !text_print(endpoint->path, sizeof endpoint->path, "%s", path))
        return "its path is not valid";
    while (text_ends(endpoint->path, "/"))
        endpoint->path[strlen(endpoint->path) - 1] = '\0';
    return NULL;
}

static bool parse_ipv4(const char *host, struct in_addr *address)
{
    char name[INET_ADDRSTRLEN];
    return text_print(name, sizeof name, "%.*s", (int)name_length(host), host) &&
           inet_pton(AF_INET, name, address) == 1;
}

bool endpoint_is_loopback(const struct endpoint *endpoint)
{
    struct in_addr address;
    if (parse_ipv4(endpoint->host, &address))
        return ntohl(address.s_addr) >> 24 == 127;
    return text_starts(endpoint->host, "[::1]") ||
           (text_starts(endpoint->host, "localhost") && name_length(endpoint->host) == strlen("localhost"));
}

bool endpoint_can_host(const struct endpoint *endpoint, const char *bucket)
{
    /* A wildcard certificate covers one label, so under TLS the bucket may have no dots. */
    return *endpoint->host != '[' && !parse_ipv4(endpoint->host, &(struct in_addr){0}) &&
           strlen(bucket) <= 63 &&
           made_of(bucket, endpoint->tls ? LOWER_AND_DIGITS "-" : LOWER_AND_DIGITS "-.");
}

bool region_is_valid(const char *region)
{
    return strlen(region) < REGION_SIZE && made_of(region, ALPHANUMERIC "-_");
}

void region_resolve(char region[REGION_SIZE], struct endpoint *endpoint)
{
    const size_t affix = strlen("fips-");
    size_t length = strlen(region);
    if (length > affix && (text_starts(region, "fips-") || text_ends(region, "-fips"))) {
        memmove(region, region + (text_starts(region, "fips-") ? affix : 0), length - affix);
        region[length - affix] = '\0';
        endpoint->fips = true;
    }
    endpoint->global = strcmp(region, "aws-global") == 0;
    for (size_t i = 0; i < COUNT_OF(PARTITIONS); i++)
        if (strcmp(region, PARTITIONS[i].global_name) == 0)
            text_print(region, REGION_SIZE, "%s", PARTITIONS[i].home_region);
}

bool bucket_is_valid(const char *bucket)
{
    return strlen(bucket) <= 255 && made_of(bucket, ALPHANUMERIC "-._:") && *bucket != '.';
}

const char *bucket_unsupported_kind(const struct endpoint *endpoint, const char *bucket)
{
    if (text_starts(bucket, "arn:"))
        return text_ends(bucket, ":accesspoint") || strstr(bucket, ":accesspoint:") ? "an access point ARN"
                                                                                    : "an ARN";
    /* Other stores give these endings no meaning. */
    if (!endpoint->aws && !strstr(endpoint->host, ".amazonaws."))
        return NULL;
    if (text_ends(bucket, "--x-s3") || text_ends(bucket, "--xa-s3"))
        return "a directory bucket (S3 Express One Zone)";
    if (text_ends(bucket, "--op-s3"))
        return "an access point of S3 on Outposts";
    return text_ends(bucket, ".mrap") ? "a Multi-Region Access Point" : NULL;
}

/* Returns true if `host` is the first `length` bytes of `domain`, or lies under them. */
static bool is_within(const char *host, const char *domain, size_t length)
{
    size_t size = strlen(host);
    return length && length <= size && strncasecmp(host + size - length, domain, length) == 0 &&
           (length == size || host[size - length - 1] == '.');
}

bool url_host_port(const char *url, char host_port[HOST_PORT_SIZE])
{
    const char *host = strstr(url, "://");
    host = host ? host + strlen("://") : "";
    size_t name_size = name_length(host);
    uint64_t port = text_starts(url, "https:") ? 443 : 80;
    if (host[name_size] == ':')
        text_number(host + name_size + 1, &port);
    text_print(host_port, HOST_PORT_SIZE, "%.*s:%u", (int)name_size, host, (unsigned)port);
    return name_size && *host != '[' && !parse_ipv4(host, &(struct in_addr){0});
}

bool no_proxy_names(const char *list, const char *url)
{
    if (!list)
        return false;
    char name[HOST_PORT_SIZE], with_port[HOST_PORT_SIZE];
    url_host_port(url, with_port);
    text_print(name, sizeof name, "%.*s", (int)name_length(with_port), with_port);
    for (size_t length; *(list += strspn(list, ", \t.")); list += length) {
        length = strcspn(list, ", \t");
        if (is_within(name, list, length) || is_within(with_port, list, length))
            return true;
    }
    return false;
}

static void append_aws_host(struct buffer *host, const struct url_spec *spec)
{
    const struct endpoint *endpoint = spec->endpoint;
    const struct aws_partition *partition = PARTITIONS;
    while (!text_starts(spec->region, partition->region_prefix))
        partition++;
    bool s3 = strcmp(spec->service, "s3") == 0, dualstack = endpoint->dualstack;
    /* GovCloud's ordinary STS is its FIPS endpoint. */
    bool fips = endpoint->fips && (s3 || dualstack || !text_starts(spec->region, "us-gov-"));
    if (endpoint->global && !fips && !dualstack && strcmp(spec->region, "us-east-1") == 0)
        buffer_print(host, "%s.%s", spec->service, partition->domain);
    else
        buffer_print(host, "%s%s%s.%s.%s", spec->service, fips ? "-fips" : "",
                     s3 && dualstack ? ".dualstack" : "", spec->region,
                     !s3 && dualstack ? partition->dualstack_domain : partition->domain);
}

bool url_build(struct url *url, const struct url_spec *spec)
{
    const struct endpoint *endpoint = spec->endpoint;
    if (spec->bucket && spec->virtual_hosted)
        buffer_print(&url->host, "%s.", spec->bucket);
    if (endpoint->aws)
        append_aws_host(&url->host, spec);
    else
        buffer_print(&url->host, "%s", endpoint->host);

    buffer_print(&url->path, "%s/", endpoint->path);
    if (spec->bucket && !spec->virtual_hosted) {
        url_encode(&url->path, spec->bucket, false);
        buffer_print(&url->path, "%s", spec->key ? "/" : "");
    }
    if (spec->key)
        url_encode(&url->path, spec->key, true);
    if (spec->query)
        fields_encode(&url->query, spec->query);
    buffer_print(&url->text, "%s://%s%s%s%s", endpoint->tls ? "https" : "http", buffer_text(&url->host),
                 buffer_text(&url->path), url->query.size ? "?" : "", buffer_text(&url->query));
    return !url->host.failed && !url->path.failed && !url->query.failed && !url->text.failed;
}

void url_free(struct url *url)
{
    buffer_free(&url->host);
    buffer_free(&url->path);
    buffer_free(&url->query);
    buffer_free(&url->text);
}
