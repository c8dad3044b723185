#include "s3/tls.h"

#include <openssl/ssl.h>

#include "s3/text.h"

static X509_STORE *parse_bundle(const char *path)
{
    X509_STORE *store = X509_STORE_new();
    /* As libcurl does, trust any certificate in the bundle, even one that is not a root. */
    if (store && X509_STORE_load_locations(store, path, NULL) &&
        X509_STORE_set_flags(store, X509_V_FLAG_TRUSTED_FIRST | X509_V_FLAG_PARTIAL_CHAIN))
        return store;
    X509_STORE_free(store);
    return NULL;
}

static CURLcode lend_authorities(CURL *easy, void *context, void *user)
{
    struct tls_cache *cache = user;
    (void)easy;
    pthread_mutex_lock(&cache->lock);
    if (!cache->authorities)
        cache->authorities = parse_bundle(cache->bundle_path);
    X509_STORE *authorities = cache->authorities;
    pthread_mutex_unlock(&cache->lock);
    if (!authorities)
        return CURLE_SSL_CACERT_BADFILE;
    SSL_CTX_set1_cert_store(context, authorities);
    return CURLE_OK;
}

static void lock_share(CURL *easy, curl_lock_data kind, curl_lock_access access, void *user)
{
    (void)easy, (void)access;
    pthread_mutex_lock(&((struct tls_cache *)user)->share_locks[kind]);
}

static void unlock_share(CURL *easy, curl_lock_data kind, void *user)
{
    (void)easy;
    pthread_mutex_unlock(&((struct tls_cache *)user)->share_locks[kind]);
}

static CURLSH *share_sessions(struct tls_cache *cache)
{
    CURLSH *share = curl_share_init();
    if (!share)
        return NULL;
    curl_share_setopt(share, CURLSHOPT_USERDATA, cache);
    curl_share_setopt(share, CURLSHOPT_LOCKFUNC, lock_share);
    curl_share_setopt(share, CURLSHOPT_UNLOCKFUNC, unlock_share);
    if (curl_share_setopt(share, CURLSHOPT_SHARE, CURL_LOCK_DATA_SSL_SESSION) == CURLSHE_OK)
        return share;
    curl_share_cleanup(share);
    return NULL;
}

/* Other TLS libraries take the same callback, but pass it a context of their own type. */
static bool uses_our_openssl(void)
{
    const char *ours = OpenSSL_version(OPENSSL_VERSION); /* It reads like "OpenSSL 3.0.11 19 Sep 2023". */
    const char *theirs = curl_version_info(CURLVERSION_NOW)->ssl_version;
    return theirs && text_starts(theirs, "OpenSSL/") && text_starts(ours, "OpenSSL ") && theirs[8] == ours[8];
}

bool tls_cache_attach(struct tls_cache *cache, const char *bundle_path, CURL *easy)
{
    pthread_mutex_lock(&cache->lock);
    cache->bundle_path = bundle_path;
    if (!cache->sessions && uses_our_openssl())
        cache->sessions = share_sessions(cache);
    CURLSH *sessions = cache->sessions;
    pthread_mutex_unlock(&cache->lock);
    if (!sessions || curl_easy_setopt(easy, CURLOPT_SSL_CTX_FUNCTION, lend_authorities) != CURLE_OK)
        return false;
    curl_easy_setopt(easy, CURLOPT_SSL_CTX_DATA, cache);
    curl_easy_setopt(easy, CURLOPT_SHARE, sessions);
    curl_easy_setopt(easy, CURLOPT_CAINFO, NULL);
    return true;
}

void tls_cache_free(struct tls_cache *cache)
{
    curl_share_cleanup(cache->sessions);
    X509_STORE_free(cache->authorities);
    cache->sessions = NULL;
    cache->authorities = NULL;
}
