/* From an endpoint, bucket and key to the URL of a request. All pure. */
#ifndef S3_ENDPOINT_H
#define S3_ENDPOINT_H

#include "s3/sign.h"

enum { REGION_SIZE = 64 };

struct endpoint {
    bool tls;
    bool aws; /* nobody named one, so the host follows from the region */
    bool fips, dualstack;
    bool global;    /* the region was given as aws-global */
    char host[264]; /* with its port, unless that is the scheme's own */
    char path[256]; /* empty, or with a slash at its start and none at its end */
};

/* NULL, or what is wrong with it. That never quotes the URL, which may hold a password. */
const char *endpoint_parse(struct endpoint *endpoint, const char *url);
bool endpoint_is_loopback(const struct endpoint *endpoint);
/* Whether the bucket can be put in the host name. */
bool endpoint_can_host(const struct endpoint *endpoint, const char *bucket);

bool region_is_valid(const char *region);
/* Turns a pseudo-region, such as aws-global or fips-us-east-1, into a real one and the endpoint's flags. */
void region_resolve(char region[REGION_SIZE], struct endpoint *endpoint);
bool bucket_is_valid(const char *bucket);
/* NULL, or what the name stands for if that needs other hosts and signatures, such as "a directory bucket".
 */
const char *bucket_unsupported_kind(const struct endpoint *endpoint, const char *bucket);

/* Whether the list, which may be NULL, names the URL's host or domain, with or without its port. */
bool no_proxy_names(const char *list, const char *url);

struct url_spec {
    const struct endpoint *endpoint;
    const char *service, *region;
    const char *bucket; /* or NULL */
    bool virtual_hosted;
    const char *key;            /* or NULL */
    const struct fields *query; /* or NULL */
};

/* Empty when zeroed. */
struct url {
    struct buffer host, path, query, text;
};

/* False without memory. Free the target either way. */
bool url_build(struct url *url, const struct url_spec *spec);
void url_free(struct url *url);

#endif
