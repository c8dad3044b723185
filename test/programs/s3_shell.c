/*
 * Drives one store for the tests in test/s3. Each line of input is a JSON request {"op": ...}, and each gets
 * a line of JSON with its status, its error, what it logged and its result. Data travels in files.
 */
#include <jansson.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <dlfcn.h>
#include <openssl/crypto.h>

#include "base/clock.h"
#include "codec/crc32c.h"
#include "s3/client.h"
#include "s3/text.h"
#include "series/uploads.h"
#include "store/s3_store.h"

static struct store *store;
static json_t *request, *result, *logged;
static struct log logger;
static atomic_int lookups;

static const char *string(const char *name)
{
    return json_string_value(json_object_get(request, name));
}

static double real(const char *name)
{
    return json_number_value(json_object_get(request, name));
}

static uint64_t number(const char *name)
{
    return (uint64_t)real(name);
}

static bool flag(const char *name)
{
    return json_is_true(json_object_get(request, name));
}

static json_t *any_text(const char *text)
{
    json_t *value = json_string(text);
    return value ? value : json_string("(not UTF-8)");
}

static void on_log(void *user, s3ckpt_log_level level, const char *message)
{
    (void)user, (void)level;
    json_array_append_new(logged, any_text(message));
}

/*
 * Names under .test never leave this process: unknown.test has no address, spread.test has four on loopback,
 * and the rest one.
 */
__attribute__((visibility("default"))) int getaddrinfo(const char *name, const char *service,
                                                       const struct addrinfo *req, struct addrinfo **pai)
{
    __typeof__(getaddrinfo) *resolve = (__typeof__(getaddrinfo) *)dlsym(RTLD_NEXT, "getaddrinfo");
    if (!name || !text_ends(name, ".test"))
        return resolve(name, service, req, pai);
    lookups++;
    if (strcmp(name, "unknown.test") == 0)
        return EAI_NONAME;
    for (int i = 1; i <= (strcmp(name, "spread.test") == 0 ? 4 : 1); i++) {
        char address[16];
        text_print(address, sizeof address, "127.0.0.%d", i);
        int failure = resolve(address, service, req, pai);
        if (failure)
            return failure;
        while (*pai)
            pai = &(*pai)->ai_next;
    }
    return 0;
}

static s3ckpt_status do_open(const struct call *call)
{
    if (store)
        store->ops->close(store);
    /* As in a trainer that used OpenSSL first, which then cleans up at exit. */
    OPENSSL_init_crypto(OPENSSL_INIT_ADD_ALL_DIGESTS, NULL);
    s3ckpt_s3_options options =
        S3CKPT_S3_OPTIONS(.endpoint = string("endpoint"), .region = string("region"),
                          .profile = string("profile"), .access_key_id = string("access_key_id"),
                          .secret_access_key = string("secret_access_key"),
                          .session_token = string("session_token"), .ca_bundle = string("ca_bundle"),
                          .storage_class = string("storage_class"), .encryption = string("encryption"),
                          .kms_key_id = string("kms_key_id"), .anonymous = flag("anonymous"),
                          .requester_pays = flag("requester_pays"),
                          .addressing = (s3ckpt_addressing)number("addressing"),
                          .max_bytes_per_second = number("max_bytes_per_second"),
                          .stall_seconds = real("stall_seconds"), .retry_seconds = real("retry_seconds"));
    TRY(store_open(&store, string("url"), &options, &logger, call->error));
    if (number("world_size"))
        store->ops->limit_writes(store, store_write_share((int)number("world_size"), false));
    return S3CKPT_OK;
}

static struct buffer read_data(void)
{
    struct buffer data = {0};
    FILE *file = fopen(string("file"), "rb");
    char piece[1 << 16];
    for (size_t got; file && (got = fread(piece, 1, sizeof piece, file)) > 0;)
        buffer_append(&data, piece, got);
    if (!file || fclose(file) != 0 || data.failed)
        abort();
    return data;
}

static s3ckpt_status write_data(s3ckpt_status status, struct buffer *data)
{
    FILE *file = fopen(string("file"), "wb");
    if (!file || fwrite(buffer_text(data), 1, data->size, file) != data->size || fclose(file) != 0)
        abort();
    buffer_free(data);
    return status;
}

/* Workers that share out `count` pieces of one job, each with an error of its own. */
struct crew {
    s3ckpt_status (*work)(struct crew *, size_t index, const struct call *);
    const struct call *call;
    struct buffer data;
    size_t part_size, count;
    struct store_upload *upload;
    atomic_size_t next;
    atomic_int status;
};

static void *crew_member(void *user)
{
    struct crew *crew = user;
    s3ckpt_error error;
    struct call call = {crew->call->cancel, crew->call->traffic, &error};
    for (size_t index; !crew->status && (index = crew->next++) < crew->count;) {
        s3ckpt_status status = crew->work(crew, index, &call);
        if (status != S3CKPT_OK && atomic_compare_exchange_strong(&crew->status, &(int){0}, (int)status))
            error_copy(crew->call->error, &error);
    }
    return NULL;
}

static s3ckpt_status crew_run(struct crew *crew)
{
    pthread_t threads[64];
    size_t helpers = MIN(MAX(number("threads"), 1), COUNT_OF(threads)) - 1;
    for (size_t i = 0; i < helpers; i++)
        if (pthread_create(&threads[i], NULL, crew_member, crew) != 0)
            abort();
    crew_member(crew);
    for (size_t i = 0; i < helpers; i++)
        pthread_join(threads[i], NULL);
    return (s3ckpt_status)crew->status;
}

static struct store_body body_of(struct iovec spans[2], const char *data, size_t size)
{
    spans[0] = (struct iovec){(void *)data, size / 3};
    spans[1] = (struct iovec){(void *)(data + size / 3), size - size / 3};
    return (struct store_body){spans, 2, size, crc32c(0, data, size) ^ flag("wrong_crc"), flag("bulk")};
}

/* With a count, it puts that many copies, under the key and a number. */
static s3ckpt_status put_one(struct crew *crew, size_t index, const struct call *call)
{
    char key[2048];
    text_print(key, sizeof key, number("count") ? "%s%zu" : "%s", string("key"), index);
    struct iovec spans[2];
    struct store_body body = body_of(spans, buffer_text(&crew->data), crew->data.size);
    return store->ops->put(store, key, &body, call);
}

static s3ckpt_status do_put(const struct call *call)
{
    struct crew crew = {.work = put_one, .call = call, .data = read_data(), .count = MAX(number("count"), 1)};
    s3ckpt_status status = crew_run(&crew);
    buffer_free(&crew.data);
    return status;
}

static s3ckpt_status upload_one(struct crew *crew, size_t index, const struct call *call)
{
    size_t offset = index * crew->part_size;
    struct iovec spans[2];
    struct store_body body =
        body_of(spans, crew->data.data + offset, MIN(crew->part_size, crew->data.size - offset));
    return store->ops->upload_part(crew->upload, (uint32_t)index + 1, &body, call);
}

static s3ckpt_status do_upload(const struct call *call)
{
    struct crew crew = {
        .work = upload_one, .call = call, .data = read_data(), .part_size = number("part_size")};
    crew.count = (crew.data.size + crew.part_size - 1) / crew.part_size;
    s3ckpt_status status = store->ops->upload_begin(store, string("key"), crew.part_size, &crew.upload, call);
    if (status == S3CKPT_OK) {
        status = crew_run(&crew);
        if (status == S3CKPT_OK && !flag("abandon"))
            status = store->ops->upload_complete(crew.upload, call);
        store->ops->upload_end(crew.upload);
    }
    buffer_free(&crew.data);
    return status;
}

static s3ckpt_status collect(void *user, const void *data, size_t size, s3ckpt_error *error)
{
    (void)error;
    buffer_append(user, data, size);
    return S3CKPT_OK;
}

static s3ckpt_status do_get(const struct call *call)
{
    struct buffer data = {0};
    return write_data(
        store->ops->get(store, string("key"), number("offset"), number("size"), collect, &data, call), &data);
}

static s3ckpt_status do_load(const struct call *call)
{
    struct buffer data = {0};
    return write_data(store->ops->load(store, string("key"), number("limit"), &data, call), &data);
}

static s3ckpt_status note_item(void *user, const struct store_item *item, s3ckpt_error *error)
{
    (void)user, (void)error;
    json_array_append_new(result, json_pack("{ss sI sI ss?}", "key", item->key, "size",
                                            (json_int_t)item->size, "modified_ms",
                                            (json_int_t)item->modified_ms, "upload_id", item->upload_id));
    return S3CKPT_OK;
}

static s3ckpt_status list_uploads(const struct call *call)
{
    struct series series = {.store = store, .network = workers_new("uploads", 4, false)};
    s3ckpt_status status = series.network ? uploads_list(&series, string("prefix"), note_item, NULL, call)
                                          : fail_threads(call->error);
    workers_free(series.network);
    return status;
}

static s3ckpt_status do_list(const struct call *call)
{
    result = json_array();
    return flag("uploads")
               ? list_uploads(call)
               : store->ops->list(store, string("prefix"), flag("shallow"), note_item, NULL, call);
}

static s3ckpt_status do_remove(const struct call *call)
{
    json_t *list = json_object_get(request, "keys");
    const char **keys = calloc(json_array_size(list) + 1, sizeof *keys);
    if (!keys)
        abort();
    for (size_t i = 0; i < json_array_size(list); i++)
        keys[i] = json_string_value(json_array_get(list, i));
    s3ckpt_status status = store->ops->remove(store, keys, json_array_size(list), call);
    free(keys);
    return status;
}

static s3ckpt_status do_versions(const struct call *call)
{
    result = json_boolean(store->ops->keeps_versions(store, call));
    return S3CKPT_OK;
}

static s3ckpt_status do_facts(const struct call *call)
{
    (void)call;
    struct s3_facts facts;
    s3_describe(s3_store_client(store), &facts);
    result = json_pack("{ss ss ss ss sb sI}", "url", store->url, "endpoint", facts.endpoint, "region",
                       facts.region, "credentials", facts.credentials, "virtual_hosted", facts.virtual_hosted,
                       "now_ms", (json_int_t)store->ops->now_ms(store));
    return S3CKPT_OK;
}

/* The keys that a request would be signed with, `later` seconds from now. */
static s3ckpt_status do_keys(const struct call *call)
{
    struct keys keys;
    bool transient;
    TRY(credentials_get(&s3_store_client(store)->credentials,
                        clock_wall_ms() + (int64_t)number("later") * 1000, &keys, &transient, call));
    result = json_pack("[sss]", keys.id, keys.secret, keys.token);
    return S3CKPT_OK;
}

static struct fields fields_of(const char *member)
{
    struct fields fields = {0};
    const char *name;
    json_t *value;
    json_object_foreach(json_object_get(request, member), name, value)
        fields_set(&fields, name, json_string_value(value));
    return fields;
}

/* The URL and headers of a request, which is not sent. */
static s3ckpt_status do_sign(const struct call *call)
{
    struct s3_client *client = s3_store_client(store);
    struct fields query = fields_of("query"), headers = fields_of("headers");
    struct keys keys;
    bool transient;
    TRY(credentials_get(&client->credentials, 0, &keys, &transient, call));
    struct url target = {0};
    struct buffer lines = {0};
    struct route route = client_route(client);
    if (!url_build(&target, &(struct url_spec){&client->settings.endpoint, "s3", route.region, client->bucket,
                                               route.virtual_hosted, string("key"), &query}) ||
        !sign_request(&lines, &(struct signing){string("method"), target.host.data, target.path.data,
                                                buffer_text(&target.query), &headers, UNSIGNED_PAYLOAD,
                                                route.region, "s3", &keys, (int64_t)number("now_ms")}))
        abort();
    result = json_pack("[ss]", target.text.data, lines.data);
    url_free(&target);
    buffer_free(&lines);
    return S3CKPT_OK;
}

/* A child tries the inherited store and closes it. The result is the status that it got. */
static s3ckpt_status do_fork(const struct call *call)
{
    pid_t child = fork();
    if (child == 0) {
        s3ckpt_status status = store_put_bytes(store, "from-child", "x", 1, call);
        store->ops->close(store);
        exit((int)status);
    }
    int ended;
    result = json_integer(waitpid(child, &ended, 0) == child && WIFEXITED(ended) ? WEXITSTATUS(ended) : -1);
    return S3CKPT_OK;
}

/* Like the library's workers, it never ends: a thread's end runs a destructor of OpenSSL's own. */
static void *load_until_refused(void *user)
{
    struct buffer data = {0};
    while (store->ops->load(store, user, 1 << 20, &data, &(struct call){0}) == S3CKPT_OK)
        continue;
    buffer_free(&data);
    pause();
    return NULL;
}

/* Exits while other threads are in the middle of requests. */
static s3ckpt_status do_exit(const struct call *call)
{
    (void)call;
    for (uint64_t i = 0; i < number("threads"); i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, load_until_refused, (void *)string("key")) != 0)
            abort();
        pthread_detach(thread);
    }
    clock_sleep(real("after"));
    exit(0);
}

/* Where the metadata sources would be asked. They are not. */
static s3ckpt_status do_metadata_urls(const struct call *call)
{
    struct key_search search = {.settings = &s3_store_client(store)->settings, .call = call};
    struct buffer container = {0}, instance = {0};
    s3ckpt_status status = container_url(search.settings, &container, call->error);
    if (status != S3CKPT_INVALID)
        status = instance_url(&search, &instance);
    result = json_pack("[s?s?]", container.data, instance.data);
    buffer_free(&container);
    buffer_free(&instance);
    return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
}

/* Where STS would be asked. It is not. */
static s3ckpt_status do_sts_url(const struct call *call)
{
    const struct s3_settings *settings = &s3_store_client(store)->settings;
    struct endpoint endpoint;
    struct url target = {0};
    TRY(settings_sts_endpoint(settings, &(struct profiles){0}, &endpoint, call->error));
    if (!url_build(&target,
                   &(struct url_spec){.endpoint = &endpoint, .service = "sts", .region = settings->region}))
        abort();
    result = json_string(target.text.data);
    url_free(&target);
    return S3CKPT_OK;
}

static s3ckpt_status do_lookups(const struct call *call)
{
    (void)call;
    result = json_integer(lookups);
    return S3CKPT_OK;
}

static s3ckpt_status dispatch(const struct call *call)
{
    static const struct {
        const char *name;
        s3ckpt_status (*run)(const struct call *);
    } operations[] = {{"open", do_open},       {"put", do_put},
                      {"upload", do_upload},   {"get", do_get},
                      {"load", do_load},       {"list", do_list},
                      {"remove", do_remove},   {"versions", do_versions},
                      {"facts", do_facts},     {"keys", do_keys},
                      {"sign", do_sign},       {"fork", do_fork},
                      {"exit", do_exit},       {"metadata_urls", do_metadata_urls},
                      {"sts_url", do_sts_url}, {"lookups", do_lookups}};
    for (size_t i = 0; i < COUNT_OF(operations); i++)
        if (strcmp(operations[i].name, string("op")) == 0 && (store || i == 0))
            return operations[i].run(call);
    abort();
}

int main(void)
{
    signal(SIGPIPE, SIG_DFL);
    logger.message = on_log;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0; json_decref(request)) {
        request = json_loads(line, 0, NULL);
        logged = json_array();
        result = NULL;
        s3ckpt_error error = {0};
        struct traffic traffic = {0};
        struct cancel cancel = {.deadline = clock_now() + (real("deadline") > 0 ? real("deadline") : 100)};
        s3ckpt_status status = dispatch(&(struct call){&cancel, &traffic, &error});
        json_t *reply = json_pack("{ss so ss ss ss si sI sI so so?}", "status", s3ckpt_status_name(status),
                                  "message", any_text(error.message), "operation", error.operation, "code",
                                  error.s3_code, "request_id", error.request_id, "http_status",
                                  error.http_status, "requests", (json_int_t)traffic.requests, "retries",
                                  (json_int_t)traffic.retries, "log", logged, "result", result);
        json_dumpf(reply, stdout, JSON_COMPACT);
        json_decref(reply);
        puts("");
        fflush(stdout);
    }
    free(line);
    if (store)
        store->ops->close(store);
    return 0;
}
