#include "s3/endpoint.h"

#include <arpa/inet.h>
#include <string.h>
#include <strings.h>

#include "s3/text.h"

#define LOWER_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"
#define ALPHANUMERIC LOWER_AND_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

static bool made_of(const char *text, const char *allowed)
{
    return *text && !text[strspn(text, allowed)];
}

/* The length of a host without its port. */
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
    /* A wildcard certificate covers one label, so no dots. */
    return *endpoint->host != '[' && !parse_ipv4(endpoint->host, &(struct in_addr){0}) &&
           strlen(bucket) <= 63 &&
           made_of(bucket, endpoint->tls ? LOWER_AND_DIGITS "-" : LOWER_AND_DIGITS "-.");
}

bool region_is_valid(const char *region)
{
    return strlen(region) < REGION_SIZE && made_of(region, ALPHANUMERIC "-_");
}

bool bucket_is_valid(const char *bucket)
{
    return strlen(bucket) <= 255 && made_of(bucket, ALPHANUMERIC "-._:") && *bucket != '.';
}

bool target_build(struct target *target, const struct place *place)
{
    const struct endpoint *endpoint = place->endpoint;
    if (place->bucket && place->virtual_hosted)
        buffer_print(&target->host, "%s.", place->bucket);
    if (endpoint->aws)
        buffer_print(&target->host, "%s%s%s.%s.amazonaws.com%s", place->service,
                     endpoint->fips ? "-fips" : "", endpoint->dualstack ? ".dualstack" : "", place->region,
                     text_starts(place->region, "cn-") ? ".cn" : "");
    else
        buffer_print(&target->host, "%s", endpoint->host);

    buffer_print(&target->path, "%s/", endpoint->path);
    if (place->bucket && !place->virtual_hosted) {
        url_encode(&target->path, place->bucket, false);
        buffer_print(&target->path, "%s", place->key ? "/" : "");
    }
    if (place->key)
        url_encode(&target->path, place->key, true);
    if (place->query)
        fields_encode(&target->query, place->query);
    buffer_print(&target->url, "%s://%s%s%s%s", endpoint->tls ? "https" : "http", buffer_text(&target->host),
                 buffer_text(&target->path), target->query.size ? "?" : "", buffer_text(&target->query));
    return !target->host.failed && !target->path.failed && !target->query.failed && !target->url.failed;
}

void target_free(struct target *target)
{
    buffer_free(&target->host);
    buffer_free(&target->path);
    buffer_free(&target->query);
    buffer_free(&target->url);
}
