#include "s3/connection.h"

#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/fork.h"
#include "base/size.h"
#include "s3/runtime.h"

static const long BUFFER_BYTES = 512L * 1024;
/* S3 closes a connection after about 5 idle seconds. */
static const long IDLE_SECONDS = 4;
/* An idle connection is closed if it would leave the process fewer descriptors than this. */
static const size_t SPARE_DESCRIPTORS = 8;

static void replace_socket(struct connection *connection, int from, int to)
{
    for (size_t i = 0; i < COUNT_OF(connection->sockets); i++)
        if (connection->sockets[i] == from) {
            connection->sockets[i] = to;
            return;
        }
}

static int begin_lookup(void *resolver, void *reserved, void *user)
{
    struct connection *connection = user;
    (void)resolver, (void)reserved;
    connection->lookup_began = clock_now();
    return 0;
}

static curl_socket_t open_socket(void *user, curlsocktype purpose, struct curl_sockaddr *address)
{
    struct connection *connection = user;
    (void)purpose;
    connection->lookup_began = 0;
    if (connection->collecting) {
        address_list_add(&connection->addresses, &address->addr);
        if (!address_list_is_empty(&connection->addresses))
            return CURL_SOCKET_BAD;
        connection->collecting = false;
    }
    address_cache_count(&connection->pool->addresses);
    int fd = descriptor_socket(address->family, address->socktype, address->protocol);
    replace_socket(connection, -1, fd);
    return fd;
}

static int close_socket(void *user, curl_socket_t fd)
{
    replace_socket(user, fd, -1);
    /* A forked child may hold a copy, which would keep the connection open. */
    shutdown(fd, SHUT_RDWR);
    return close(fd);
}

static void destroy(struct connection *connection)
{
    curl_easy_cleanup(connection->easy);
    curl_multi_cleanup(connection->multi);
    curl_slist_free_all(connection->resolve);
    free(connection);
}

static struct connection *create(struct connections *pool)
{
    struct connection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    *connection = (struct connection){
        .multi = curl_multi_init(), .easy = curl_easy_init(), .sockets = {-1, -1, -1, -1}, .pool = pool};
    if (connection->multi && connection->easy)
        return connection;
    destroy(connection);
    return NULL;
}

static bool configure(struct connections *pool, struct connection *connection)
{
    const struct s3_settings *settings = pool->settings;
    CURL *easy = connection->easy;
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, BUFFER_BYTES);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, BUFFER_BYTES);
    curl_easy_setopt(easy, CURLOPT_MAXAGE_CONN, IDLE_SECONDS);
    /* Each handle shuffles its own copy of the endpoint's addresses, which spreads the connections. */
    curl_easy_setopt(easy, CURLOPT_DNS_SHUFFLE_ADDRESSES, 1L);
#if LIBCURL_VERSION_NUM >= 0x075700
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L); /* Do not wait for a name lookup that hangs. */
#endif
    curl_easy_setopt(easy, CURLOPT_RESOLVER_START_FUNCTION, begin_lookup);
    curl_easy_setopt(easy, CURLOPT_RESOLVER_START_DATA, connection);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, connection);
    curl_easy_setopt(easy, CURLOPT_CLOSESOCKETFUNCTION, close_socket);
    curl_easy_setopt(easy, CURLOPT_CLOSESOCKETDATA, connection);
    if (settings->ca_bundle) {
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
        if (!tls_cache_attach(&pool->tls, settings->ca_bundle, easy) &&
            curl_easy_setopt(easy, CURLOPT_CAINFO, settings->ca_bundle) != CURLE_OK)
            return false;
    }
    return curl_easy_setopt(easy, CURLOPT_NOPROXY, settings->no_proxy ? settings->no_proxy : "") ==
               CURLE_OK &&
           curl_easy_setopt(easy, CURLOPT_USERAGENT, "s3ckpt/" S3CKPT_VERSION) == CURLE_OK;
}

struct connection *connection_take(struct connections *pool)
{
    pthread_mutex_lock(&pool->lock);
    struct connection *connection = pool->idle;
    if (connection)
        pool->idle = connection->next;
    pthread_mutex_unlock(&pool->lock);
    if (!connection)
        connection = create(pool);
    if (connection && !configure(pool, connection)) {
        destroy(connection);
        return NULL;
    }
    return connection;
}

/* If memory is short, libcurl is left to look up the host. */
static void set_resolve(struct connection *connection, const char *entry)
{
    struct curl_slist *old = connection->resolve;
    connection->resolve = curl_slist_append(NULL, entry);
    curl_easy_setopt(connection->easy, CURLOPT_RESOLVE, connection->resolve);
    curl_slist_free_all(old);
}

void connection_aim(struct connection *connection, const char *url)
{
    char forget[1 + HOST_PORT_SIZE] = "-", *host_port = forget + 1;
    if (!url_host_port(url, host_port))
        return;
    address_list_begin(&connection->addresses, host_port);
    connection->collecting = !address_cache_get(&connection->pool->addresses, &connection->addresses);
    set_resolve(connection, connection->collecting ? forget : connection->addresses.text);
}

bool connection_looked_up(struct connection *connection)
{
    bool found = connection->collecting && !address_list_is_empty(&connection->addresses);
    connection->collecting = false;
    if (found) {
        address_cache_put(&connection->pool->addresses, &connection->addresses);
        set_resolve(connection, connection->addresses.text);
    }
    return found;
}

void connection_give(struct connections *pool, struct connection *connection, bool reuse)
{
    if (!reuse || descriptor_headroom(connection->sockets[0]) < SPARE_DESCRIPTORS) {
        destroy(connection);
        return;
    }
    curl_easy_reset(connection->easy);
    pthread_mutex_lock(&pool->lock);
    connection->next = pool->idle;
    pool->idle = connection;
    pthread_mutex_unlock(&pool->lock);
}

void connection_abort(const struct connection *connection)
{
    const struct linger reset = {.l_onoff = 1};
    for (size_t i = 0; i < COUNT_OF(connection->sockets); i++)
        if (connection->sockets[i] >= 0)
            setsockopt(connection->sockets[i], SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
}

uint64_t connection_backlog(const struct connection *connection)
{
    uint64_t total = 0;
    for (size_t i = 0; i < COUNT_OF(connection->sockets); i++) {
        int bytes = 0;
        if (connection->sockets[i] >= 0 && ioctl(connection->sockets[i], SIOCOUTQ, &bytes) == 0)
            total += (uint64_t)bytes;
    }
    return total;
}

void connections_close(struct connections *pool)
{
    if (runtime_enter(NULL) != S3CKPT_OK)
        return;
    struct pipe_guard guard;
    pipe_guard_begin(&guard);
    fork_block();
    while (pool->idle) {
        struct connection *connection = pool->idle;
        pool->idle = connection->next;
        destroy(connection);
    }
    tls_cache_free(&pool->tls);
    fork_unblock();
    pipe_guard_end(&guard);
    runtime_leave();
}
