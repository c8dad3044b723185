/* s3ckpt_diagnose tries each thing that a run will do, once, in a scratch folder. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/size.h"
#include "codec/crc32c.h"
#include "device/device.h"
#include "root_access.h"
#include "store/upload.h"

static const double CHECK_SECONDS = 30, CLEANUP_SECONDS = 10;
static const char SAMPLE[] = "s3ckpt doctor wrote this, and deletes it when it is done.\n";
enum { SAMPLE_SIZE = sizeof SAMPLE - 1, CLOCK_TOLERANCE_SECONDS = 60 };

enum { PLAIN, MULTIPART, MISCHECKED, ABORTED, SCRATCH_COUNT };

struct doctor {
    struct store *store;
    bool remote; /* The store is reached over a network, and is not a directory. */
    void (*visit)(void *user, const s3ckpt_check *check);
    void *user;
    char folder[48], keys[SCRATCH_COUNT][64];

    /* These three belong to the check that is under way. */
    const char *name;
    struct call call;
    s3ckpt_error error;

    bool unreachable; /* Every further request would fail in the same way. */
    bool written, tried_writing, aborted;
    s3ckpt_error first_failure;
};

PRINTF_LIKE(4)
static void report(struct doctor *doctor, s3ckpt_verdict verdict, const char *remedy, const char *format, ...)
{
    char detail[sizeof doctor->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    if (doctor->visit)
        doctor->visit(doctor->user, &(s3ckpt_check){doctor->name, verdict, detail, remedy});
}

/* Reports the failure in doctor->error, unless the check was only interrupted. */
static void report_failure(struct doctor *doctor, const char *remedy)
{
    if (doctor->error.status == S3CKPT_CANCELLED)
        return;
    if (doctor->first_failure.status == S3CKPT_OK) {
        doctor->first_failure = doctor->error;
        error_prepend(&doctor->first_failure, "the %s check failed: ", doctor->name);
    }
    /* The S3 client ends its message with the remedy, as a sentence of its own. */
    char *message = doctor->error.message, *last = NULL;
    for (char *stop = message; doctor->remote && (stop = strstr(stop, ". ")); stop++)
        last = stop;
    if (last)
        *last = '\0';
    report(doctor, S3CKPT_CHECK_FAILED, last ? last + 2 : remedy, "%s", message);
}

static bool conclude(struct doctor *doctor, s3ckpt_status status, const char *success)
{
    if (status == S3CKPT_OK)
        report(doctor, S3CKPT_CHECK_PASSED, "", "%s", success);
    else
        report_failure(doctor, doctor->remote ? "Check the store's health and the network."
                                              : "Check the directory's permissions and free space.");
    return status == S3CKPT_OK;
}

static void check_credentials(struct doctor *doctor)
{
    if (doctor->store->ops->authenticate(doctor->store, &doctor->call) != S3CKPT_OK) {
        report_failure(doctor, "Mend that source, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.");
        doctor->unreachable = true;
        return;
    }
    struct store_facts facts;
    doctor->store->ops->describe(doctor->store, &facts);
    if (facts.credentials_lapse)
        report(doctor, S3CKPT_CHECK_WARNED,
               "For a long run, use a role or credential_process, which renew themselves.",
               "temporary, from %s, which does not say when they expire", facts.credentials);
    else
        report(doctor, S3CKPT_CHECK_PASSED, "", "from %s", facts.credentials);
}

static s3ckpt_status count_item(void *user, const struct store_item *item, s3ckpt_error *error)
{
    (void)item, (void)error;
    ++*(size_t *)user;
    return S3CKPT_OK;
}

static s3ckpt_status count_scratch(struct doctor *doctor, size_t *count)
{
    *count = 0;
    return doctor->store->ops->list(doctor->store, doctor->folder, false, count_item, count, &doctor->call);
}

static void check_endpoint(struct doctor *doctor)
{
    s3ckpt_status status = count_scratch(doctor, &(size_t){0});
    const char *code = doctor->error.s3_code;
    /* A denied listing shows that the store is there, and is the list check's to report. */
    if (status != S3CKPT_OK && (status != S3CKPT_DENIED || (*code && strcmp(code, "AccessDenied") != 0))) {
        doctor->name = status == S3CKPT_DENIED ? "access" : doctor->name;
        report_failure(doctor, "Check AWS_ENDPOINT_URL, and that the store is running.");
        doctor->unreachable = true;
        return;
    }
    struct store_facts facts;
    doctor->store->ops->describe(doctor->store, &facts);
    report(doctor, S3CKPT_CHECK_PASSED, "", "%s", facts.endpoint);
}

static void check_write(struct doctor *doctor)
{
    s3ckpt_status status =
        store_put_bytes(doctor->store, doctor->keys[PLAIN], SAMPLE, SAMPLE_SIZE, &doctor->call);
    doctor->tried_writing = status != S3CKPT_DENIED;
    doctor->written = conclude(doctor, status, "stored an object");
}

static void check_list(struct doctor *doctor)
{
    size_t count = 0;
    s3ckpt_status status =
        doctor->store->ops->list(doctor->store, "", true, count_item, &(size_t){0}, &doctor->call);
    if (status == S3CKPT_OK)
        status = count_scratch(doctor, &count);
    if (status == S3CKPT_OK && doctor->written && !count)
        status = fail(&doctor->error, S3CKPT_IO_ERROR,
                      "a new object is missing from the listing. Use a store whose listings are consistent.");
    conclude(doctor, status, doctor->written ? "a new object is listed at once" : "listed the root");
}

/* Reads the sample whole, and then all but its first byte as a range. */
static s3ckpt_status read_back(struct doctor *doctor, const char *key)
{
    struct store *store = doctor->store;
    SCOPED(buffer_free) struct buffer content = {0};
    TRY(store->ops->load(store, key, SAMPLE_SIZE, &content, &doctor->call));
    TRY(store->ops->get(store, key, 1, SAMPLE_SIZE - 1, store_append, &content, &doctor->call));
    if (content.size != 2 * SAMPLE_SIZE - 1 || memcmp(content.data, SAMPLE, SAMPLE_SIZE) != 0 ||
        strcmp(content.data + SAMPLE_SIZE, &SAMPLE[1]) != 0)
        return fail(&doctor->error, S3CKPT_DAMAGED,
                    "other bytes came back than were stored. Look for a proxy or gateway that alters them.");
    return S3CKPT_OK;
}

/* Ranks wait for one another by asking for keys that are not there yet. */
static s3ckpt_status read_missing(struct doctor *doctor)
{
    struct store *store = doctor->store;
    SCOPED(buffer_free) struct buffer content = {0};
    s3ckpt_status status =
        store->ops->load(store, doctor->keys[ABORTED], SAMPLE_SIZE, &content, &doctor->call);
    return status == S3CKPT_NOT_FOUND ? S3CKPT_OK : status;
}

static void check_read(struct doctor *doctor)
{
    s3ckpt_status status = doctor->written ? read_back(doctor, doctor->keys[PLAIN]) : S3CKPT_OK;
    conclude(doctor, status == S3CKPT_OK ? read_missing(doctor) : status,
             doctor->written ? "read it back, whole and by range" : "reading is allowed");
}

static struct store_body sample_body(void)
{
    static const struct iovec span = {(void *)SAMPLE, SAMPLE_SIZE};
    return (struct store_body){&span, 1, SAMPLE_SIZE, crc32c(0, SAMPLE, SAMPLE_SIZE), true};
}

static void check_multipart(struct doctor *doctor)
{
    struct store_body body = sample_body();
    struct upload *upload = upload_new(doctor->store, doctor->keys[MULTIPART], STORE_MIN_PART);
    s3ckpt_status status =
        upload ? upload_send(upload, 1, false, &body, &doctor->call) : fail_memory(&doctor->error);
    if (status == S3CKPT_OK)
        status = upload_complete(upload, &doctor->call);
    upload_end(upload);
    conclude(doctor, status, "completed an upload in parts");
}

static s3ckpt_status abort_item(void *user, const struct store_item *item, s3ckpt_error *error)
{
    (void)error;
    struct doctor *doctor = user;
    doctor->aborted = true;
    return doctor->store->ops->abort_upload(doctor->store, item->key, item->upload_id, &doctor->call);
}

static void check_abort(struct doctor *doctor)
{
    struct store *store = doctor->store;
    struct store_upload *upload;
    s3ckpt_status status =
        store->ops->upload_begin(store, doctor->keys[ABORTED], STORE_MIN_PART, &upload, &doctor->call);
    if (status == S3CKPT_OK) {
        status = store->ops->list_uploads(store, doctor->folder, abort_item, doctor, &doctor->call);
        store->ops->upload_end(upload);
    }
    if (status == S3CKPT_OK && !doctor->aborted)
        report(doctor, S3CKPT_CHECK_WARNED, "Have a lifecycle rule abort incomplete multipart uploads.",
               "the store does not list open uploads, so pruning cannot sweep those that a crash leaves");
    else
        conclude(doctor, status, "found an open upload and aborted it");
}

static void check_checksums(struct doctor *doctor)
{
    struct store_body body = sample_body();
    body.crc32c ^= 1;
    s3ckpt_status status =
        doctor->store->ops->put(doctor->store, doctor->keys[MISCHECKED], &body, &doctor->call);
    struct store_facts facts;
    doctor->store->ops->describe(doctor->store, &facts);
    if (status == S3CKPT_IO_ERROR && (doctor->error.http_status == 400 || doctor->error.http_status == 200))
        report(doctor, S3CKPT_CHECK_PASSED, "", "the store refuses data whose CRC32C is wrong");
    else if (status != S3CKPT_OK)
        conclude(doctor, status, "");
    else if (facts.sends_md5)
        report(doctor, S3CKPT_CHECK_WARNED,
               "Saves use more CPU here; a newer release of the store may check CRC32C.",
               "the store does not check CRC32C, so uploads carry an MD5");
    else
        report(doctor, S3CKPT_CHECK_WARNED, "Run `s3ckpt verify` on checkpoints that matter.",
               "the store accepts a wrong CRC32C, so damage on the way in shows only when it is read");
}

static void check_versioning(struct doctor *doctor)
{
    bool enabled = doctor->store->ops->keeps_versions(doctor->store, &doctor->call);
    s3ckpt_status status = doctor->error.status;
    if (enabled)
        report(doctor, S3CKPT_CHECK_WARNED,
               "Add a lifecycle rule that expires noncurrent versions and delete markers.",
               "the bucket keeps versions, so pruning frees no space");
    else if (status == S3CKPT_OK)
        report(doctor, S3CKPT_CHECK_PASSED, "", "off, so pruning frees space");
    else if (status != S3CKPT_CANCELLED)
        report(doctor, S3CKPT_CHECK_WARNED,
               "Allow s3:GetBucketVersioning, or see for yourself that versioning is off.",
               "the store does not say whether it keeps versions (%d %s)", doctor->error.http_status,
               doctor->error.s3_code);
}

static void check_clock(struct doctor *doctor)
{
    long long ahead = (clock_wall_ms() - doctor->store->ops->now_ms(doctor->store)) / 1000;
    if (llabs(ahead) > CLOCK_TOLERANCE_SECONDS)
        report(doctor, S3CKPT_CHECK_WARNED,
               "s3ckpt goes by the store's clock, but other tools may not: set up NTP.",
               "this machine is %lld s %s the store", llabs(ahead), ahead > 0 ? "ahead of" : "behind");
    else
        report(doctor, S3CKPT_CHECK_PASSED, "", "within %lld s of the store's", llabs(ahead) + 1);
}

static void check_delete(struct doctor *doctor)
{
    const char *keys[SCRATCH_COUNT];
    for (size_t i = 0; i < SCRATCH_COUNT; i++)
        keys[i] = doctor->keys[i];
    s3ckpt_status status = doctor->store->ops->remove(doctor->store, keys, SCRATCH_COUNT, &doctor->call);
    if (status != S3CKPT_OK && doctor->written)
        error_prepend(&doctor->error, "%s/%s is left behind: ", doctor->store->url, doctor->folder);
    conclude(doctor, status, doctor->written ? "deleted what the checks wrote" : "deleting is allowed");
}

static void check_gpu(struct doctor *doctor)
{
    char text[512];
    s3ckpt_status status = device_describe(text, sizeof text, &doctor->error);
    if (status == S3CKPT_OK)
        report(doctor, S3CKPT_CHECK_PASSED, "", "%s", text);
    else if (status == S3CKPT_NOT_FOUND)
        report(doctor, S3CKPT_CHECK_PASSED, "", "no GPU or driver here; host memory needs neither");
    else
        report_failure(doctor, "See that nvidia-smi works here, and that the container was given the GPUs.");
}

enum { REMOTE_ONLY = 1, NEEDS_STORE = 2, NEEDS_WRITE = 4, CLEANS_UP = 8 };

static const struct check {
    const char *name;
    void (*run)(struct doctor *);
    unsigned flags;
} CHECKS[] = {{"credentials", check_credentials, REMOTE_ONLY},
              {"endpoint", check_endpoint, REMOTE_ONLY | NEEDS_STORE},
              {"write", check_write, NEEDS_STORE},
              {"list", check_list, NEEDS_STORE},
              {"read", check_read, NEEDS_STORE},
              {"multipart", check_multipart, NEEDS_WRITE},
              {"abort", check_abort, REMOTE_ONLY | NEEDS_WRITE},
              {"checksums", check_checksums, REMOTE_ONLY | NEEDS_WRITE},
              {"delete", check_delete, NEEDS_STORE | CLEANS_UP},
              {"versioning", check_versioning, REMOTE_ONLY | NEEDS_STORE},
              {"clock", check_clock, REMOTE_ONLY | NEEDS_STORE},
              {"gpu", check_gpu, 0}};

static void run_check(struct doctor *doctor, const struct check *check, struct cancel *whole)
{
    if (((check->flags & REMOTE_ONLY) && !doctor->remote) ||
        ((check->flags & NEEDS_STORE) && doctor->unreachable) ||
        ((check->flags & NEEDS_WRITE) && !doctor->written))
        return;
    bool interrupted = cancel_check(whole, NULL) != S3CKPT_OK;
    if (interrupted && !((check->flags & CLEANS_UP) && doctor->tried_writing))
        return;
    struct cancel cancel = {.deadline = clock_now() + (interrupted ? CLEANUP_SECONDS : CHECK_SECONDS),
                            .parent = check->flags & CLEANS_UP ? NULL : whole};
    doctor->name = check->name;
    doctor->error = (s3ckpt_error){0};
    doctor->call = (struct call){.cancel = &cancel, .error = &doctor->error};
    check->run(doctor);
    doctor->call.cancel = NULL;
}

s3ckpt_status s3ckpt_diagnose(s3ckpt_root *root, void (*visit)(void *user, const s3ckpt_check *check),
                              void *user, s3ckpt_error *error)
{
    struct cancel cancel;
    char id[17];
    TRY(root_enter(root, &cancel, error));
    TRY(random_hex(id, sizeof id - 1, error));
    struct store *store = root_store(root);
    struct doctor doctor = {.store = store, .remote = store_is_remote(store), .visit = visit, .user = user};
    text_print(doctor.folder, sizeof doctor.folder, ".s3ckpt/doctor-%s/", id);
    for (size_t i = 0; i < SCRATCH_COUNT; i++)
        text_print(doctor.keys[i], sizeof doctor.keys[i], "%s%zu", doctor.folder, i);
    for (size_t i = 0; i < COUNT_OF(CHECKS); i++)
        run_check(&doctor, &CHECKS[i], &cancel);
    TRY(cancel_check(&cancel, error));
    return doctor.first_failure.status == S3CKPT_OK ? S3CKPT_OK : error_copy(error, &doctor.first_failure);
}
