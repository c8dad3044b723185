/* One line, as an endpoint, an s3:// root, a key, a template and a receipt. No request is made. */
#include "commit/receipt.h"
#include "fuzz.h"
#include "s3/endpoint.h"
#include "s3/text.h"
#include "store/store.h"

#define SAVE "0123456789abcdef0123456789abcdef-00000002-5be1d07a"

void fuzz_seeds(void)
{
    const char *seeds[] = {"https://store.invalid:9000/s3/",
                           "http://[::1]:80",
                           "http://127.0.0.1",
                           "HTTP://localhost",
                           "s3://bucket//run/a b+c%2F\xc3\xa9/",
                           "run-{step}steps",
                           "run-1000steps",
                           "manifest-1-2-" SAVE ".json",
                           "deleting-" SAVE "-00000001",
                           "pin",
                           SAVE "/catalog-0000abcd",
                           SAVE "/index/00003-0000abcd",
                           SAVE "/data/00003-0000abcd-12"};
    for (size_t i = 0; i < COUNT_OF(seeds); i++)
        fuzz_seed_text(seeds[i]);
    fuzz_seed_text(receipt_text(&(struct receipt){SAVE, {3, 4}, 100, {20, 7}}).text);
}

static void as_endpoint(const char *text)
{
    struct endpoint endpoint, again;
    if (endpoint_parse(&endpoint, text))
        return;
    endpoint_is_loopback(&endpoint);
    struct url target = {0};
    REQUIRE(url_build(&target, &(struct url_spec){.endpoint = &endpoint,
                                                  .bucket = "bucket",
                                                  .virtual_hosted = endpoint_can_host(&endpoint, "bucket"),
                                                  .key = text}));
    REQUIRE(text_is_token(target.text.data) && !strpbrk(target.text.data, "@?#\\"));
    buffer_truncate(&target.text, 0);
    buffer_print(&target.text, "http%s://%s%s", endpoint.tls ? "s" : "", endpoint.host, endpoint.path);
    REQUIRE(!endpoint_parse(&again, target.text.data));
    REQUIRE(!strcmp(again.host, endpoint.host) && !strcmp(again.path, endpoint.path));
    url_free(&target);
}

static struct store *open_store(const char *url)
{
    struct store *store;
    s3ckpt_error error;
    s3ckpt_s3_options options = S3CKPT_S3_OPTIONS(.endpoint = "http://127.0.0.1:1", .access_key_id = "id",
                                                  .secret_access_key = "key");
    s3ckpt_status status = store_open(&store, url, &options, NULL, &error);
    REQUIRE(status == S3CKPT_OK || status == S3CKPT_INVALID);
    return store;
}

/* A root's canonical URL names the same root. */
static void as_root(const char *text)
{
    struct store *store = text_starts(text, "s3:") ? open_store(text) : NULL;
    if (!store)
        return;
    struct buffer url = {0};
    buffer_print(&url, "%s/", store->url);
    struct store *again = open_store(url.data);
    buffer_free(&url);
    REQUIRE(again && !strcmp(again->url, store->url) && !text_ends(store->url, "/"));
    again->ops->close(again);
    store->ops->close(store);
}

static void as_escaped(const char *text)
{
    struct buffer url = {0};
    url_encode(&url, text, true);
    REQUIRE(!url.data || (url_decode(url.data) && !strcmp(url.data, text)));
    buffer_free(&url);
    char *copy = strdup(text);
    REQUIRE(copy && (url_decode(copy) || !strcmp(copy, text)));
    free(copy);
}

static void as_name(const char *text)
{
    s3ckpt_error error;
    char name[NAME_SIZE];
    int64_t step;
    if (template_check(text, &error) == S3CKPT_OK) {
        name_of_step(text, INT64_MAX, name);
        REQUIRE(name_check(name, &error) == S3CKPT_OK && name_to_step(text, name, &step) &&
                step == INT64_MAX);
    }
    if (name_to_step("run-{step}steps", text, &step)) {
        name_of_step("run-{step}steps", step, name);
        REQUIRE(!strcmp(name, text));
    }
}

static void as_key(const char *text)
{
    struct commit_id id;
    struct receipt receipt;
    if (key_classify(text, &id) == KEY_MANIFEST)
        REQUIRE(!strcmp(key_manifest("a", &id).text + strlen("a/"), text));
    if (receipt_parse(text, &receipt))
        REQUIRE(receipt.head.size && receipt.head.size <= receipt.index_size);
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    (void)data, (void)size;
    location_check(text, &(s3ckpt_error){0});
    no_proxy_names(text, text);
    as_endpoint(text);
    as_root(text);
    as_escaped(text);
    as_name(text);
    as_key(text);
}
