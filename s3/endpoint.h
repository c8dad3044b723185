/* These pure functions build a request's URL from an endpoint, a bucket and a key. */
#ifndef S3_ENDPOINT_H
#define S3_ENDPOINT_H

#include "s3/sign.h"

enum { REGION_SIZE = 64, HOST_PORT_SIZE = 336 };

struct endpoint {
    bool tls;
    bool aws; /* No endpoint was given, so the host is Amazon's for the region. */
    bool fips, dualstack;
    bool global;    /* The region was given as aws-global. */
    char host[264]; /* It includes the port, unless that is the default. */
    char path[256]; /* It is empty, or starts with a slash and does not end in one. */
};

/* Returns NULL, or what is wrong. The text never quotes the URL, which may hold a password. */
const char *endpoint_parse(struct endpoint *endpoint, const char *url);
bool endpoint_is_loopback(const struct endpoint *endpoint);
/* Returns true if the bucket can be part of the host name. */
bool endpoint_can_host(const struct endpoint *endpoint, const char *bucket);

bool region_is_valid(const char *region);
/* Turns a pseudo-region, such as aws-global or fips-us-east-1, into a real one and the endpoint's flags. */
void region_resolve(char region[REGION_SIZE], struct endpoint *endpoint);
bool bucket_is_valid(const char *bucket);
/* Returns NULL for a supported bucket, or else its kind, such as "a directory bucket". */
const char *bucket_unsupported_kind(const struct endpoint *endpoint, const char *bucket);

/* Writes a URL's HOST:PORT, also if the port is the default. Returns false if the host is an address. */
bool url_host_port(const char *url, char host_port[HOST_PORT_SIZE]);
/* Returns true if the list, which may be NULL, names the URL's host or domain, with or without its port. */
bool no_proxy_names(const char *list, const char *url);

struct url_spec {
    const struct endpoint *endpoint;
    const char *service, *region;
    const char *bucket; /* The bucket, key and query may each be NULL. */
    bool virtual_hosted;
    const char *key;
    const struct fields *query;
};

struct url {
    struct buffer host, path, query, text;
};

/* Fills a zeroed `url`, which must be freed either way. Returns false if memory ran out. */
bool url_build(struct url *url, const struct url_spec *spec);
void url_free(struct url *url);

#endif
