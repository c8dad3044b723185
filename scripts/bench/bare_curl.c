/* The floor: bare libcurl moving 16 MiB objects from and to memory, each sent with its CRC32C, and no more.
 */
#include <curl/curl.h>
#include <stdatomic.h>

#include "base/buffer.h"
#include "codec/crc32c.h"
#include "s3/sign.h"
#include "scripts/bench/workload.h"

#define OBJECT_BYTES (16 * MIB)
#define THREADS_MAX 256

static struct workload load;
static const char *endpoint;
static struct keys keys;
static bool uploading;
static atomic_size_t next_object;

static size_t move_bytes(char *bytes, size_t one, size_t size, void *user)
{
    struct piece *left = user;
    size = MIN(one * size, left->size);
    if (uploading)
        memcpy(bytes, load.data + left->offset, size);
    else
        memcpy(load.back + left->offset, bytes, size);
    left->offset += size;
    left->size -= size;
    return size;
}

/* libcurl's own signing cannot leave out Expect, nor in older releases the payload's hash. */
static struct curl_slist *signed_headers(const char *path, struct piece piece)
{
    struct buffer lines = {0};
    struct fields fields = {0};
    char crc[CRC32C_BASE64_SIZE];
    if (uploading) {
        crc32c_base64(crc, crc32c_uncached(load.data + piece.offset, piece.size));
        fields_set(&fields, "x-amz-checksum-crc32c", crc);
    }
    struct signing signing = {uploading ? "PUT" : "GET",
                              strstr(endpoint, "//") + 2,
                              path,
                              "",
                              &fields,
                              UNSIGNED_PAYLOAD,
                              "us-east-1",
                              "s3",
                              &keys,
                              clock_wall_ms()};
    if (!sign_request(&lines, &signing))
        errx(1, "out of memory");
    struct curl_slist *headers = curl_slist_append(NULL, "Expect:");
    for (char *rest = lines.data, *line; (line = strtok_r(rest, "\r\n", &rest));)
        headers = curl_slist_append(headers, line);
    buffer_free(&lines);
    return headers;
}

static void *transfer(void *handle)
{
    for (size_t object; (object = next_object++) * OBJECT_BYTES < load.size;) {
        struct piece left = {object * OBJECT_BYTES, MIN(OBJECT_BYTES, load.size - object * OBJECT_BYTES)};
        char path[64], url[1024];
        text_print(path, sizeof path, "/s3ckpt/%zu", object);
        text_print(url, sizeof url, "%s%s", endpoint, path);
        struct curl_slist *headers = signed_headers(path, left);
        curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(handle, CURLOPT_URL, url);
        curl_easy_setopt(handle, CURLOPT_UPLOAD, (long)uploading);
        curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, (curl_off_t)left.size);
        curl_easy_setopt(handle, CURLOPT_READDATA, &left);
        curl_easy_setopt(handle, CURLOPT_WRITEDATA, &left);
        CURLcode code = curl_easy_perform(handle);
        if (code != CURLE_OK)
            errx(1, "%s: %s", url, curl_easy_strerror(code));
        curl_slist_free_all(headers);
    }
    return NULL;
}

static CURL *new_handle(void)
{
    CURL *handle = curl_easy_init();
    if (!handle)
        errx(1, "libcurl did not start");
    if (getenv("AWS_CA_BUNDLE"))
        curl_easy_setopt(handle, CURLOPT_CAINFO, getenv("AWS_CA_BUNDLE"));
    curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, (long)(512 * KIB));
    curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, (long)(512 * KIB));
    curl_easy_setopt(handle, CURLOPT_READFUNCTION, move_bytes);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, move_bytes);
    return handle;
}

static void run(const char *phase, CURL *const handles[], long count)
{
    pthread_t threads[THREADS_MAX];
    uploading = !strcmp(phase, "save");
    next_object = 0;
    struct stopwatch watch = stopwatch_start();
    for (long i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, transfer, handles[i]))
            errx(1, "cannot start a thread");
    for (long i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    stopwatch_report(watch, phase, load.size);
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    if (!value)
        errx(2, "%s is not set: run this under scripts/s3-server", name);
    return value;
}

int main(int argc, char **argv)
{
    long count = argc == 4 ? strtol(argv[3], NULL, 10) : 0;
    if (count < 1 || count > THREADS_MAX)
        errx(2, "usage: bare_curl FILE save|both THREADS");
    load = workload_read(argv[1]);
    endpoint = variable("AWS_ENDPOINT_URL");
    text_print(keys.id, sizeof keys.id, "%s", variable("AWS_ACCESS_KEY_ID"));
    text_print(keys.secret, sizeof keys.secret, "%s", variable("AWS_SECRET_ACCESS_KEY"));
    curl_global_init(CURL_GLOBAL_DEFAULT);
    CURL *handles[THREADS_MAX];
    for (long i = 0; i < count; i++)
        handles[i] = new_handle();
    run("save", handles, count);
    if (!strcmp(argv[2], "both")) {
        run("restore", handles, count);
        workload_compare(&load);
    }
    return 0;
}
