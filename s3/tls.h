/* A pool's TLS connections share one parsed CA bundle, and the sessions that they may resume. */
#ifndef S3_TLS_H
#define S3_TLS_H

#include <curl/curl.h>
#include <openssl/x509_vfy.h>
#include <pthread.h>
#include <stdbool.h>

/* A zeroed cache is empty. Use it only while forks are blocked. */
struct tls_cache {
    pthread_mutex_t share_locks[CURL_LOCK_DATA_LAST]; /* libcurl takes these. */

    pthread_mutex_t lock; /* It guards the members below. */
    const char *bundle_path;
    X509_STORE *authorities; /* The first handshake parses them. */
    CURLSH *sessions;
};

/*
 * Makes the handle use the cache instead of reading the bundle itself. The path is borrowed. Returns false if
 * memory ran out, or if libcurl uses another TLS library than ours.
 */
bool tls_cache_attach(struct tls_cache *cache, const char *bundle_path, CURL *easy);
/* Call this once every handle is gone. */
void tls_cache_free(struct tls_cache *cache);

#endif
