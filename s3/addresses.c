#include "s3/addresses.h"

#include <netdb.h>
#include <string.h>

#include "base/clock.h"
#include "s3/text.h"

/* S3 answers each lookup with 8 of its many addresses, for 5 seconds. More connections need more of them. */
static const double ANSWER_SECONDS = 5;
enum { SOCKETS_PER_ANSWER = 64 };

void address_list_begin(struct address_list *list, const char *host_port)
{
    text_print(list->text, sizeof list->text, "%s:", host_port);
    list->name_size = strlen(list->text);
}

void address_list_add(struct address_list *list, const struct sockaddr *address)
{
    char number[INET6_ADDRSTRLEN];
    socklen_t size =
        address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
    /* libcurl cannot be given an address that names its interface. */
    if (getnameinfo(address, size, number, sizeof number, NULL, 0, NI_NUMERICHOST) != 0 ||
        strchr(number, '%'))
        return;
    size_t used = strlen(list->text);
    if (!text_print(list->text + used, sizeof list->text - used, "%s%s", used > list->name_size ? "," : "",
                    number))
        list->text[used] = '\0';
}

bool address_list_is_empty(const struct address_list *list)
{
    return !list->text[list->name_size];
}

void address_cache_put(struct address_cache *cache, const struct address_list *list)
{
    LOCKED(&cache->lock);
    cache->list = *list;
    cache->expires = clock_now() + ANSWER_SECONDS;
    cache->sockets = 0;
}

bool address_cache_get(struct address_cache *cache, struct address_list *list)
{
    LOCKED(&cache->lock);
    bool found = clock_now() < cache->expires && cache->sockets < SOCKETS_PER_ANSWER &&
                 text_starts(cache->list.text, list->text);
    if (found)
        *list = cache->list;
    return found;
}

void address_cache_count(struct address_cache *cache)
{
    LOCKED(&cache->lock);
    cache->sockets++;
}
