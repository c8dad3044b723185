/*
 * This is a client for one bucket of an S3-compatible store. Every call blocks, honours its cancel and
 * retries what is transient. Any number of threads may share a client. In a forked child an inherited client
 * refuses work, and closing it does nothing. S3CKPT_NOT_FOUND means a missing key and nothing else.
 */
#ifndef S3_S3_H
#define S3_S3_H

#include <sys/uio.h>

#include "base/call.h"
#include "base/log.h"

#define S3_MAX_KEY 1024
#define S3_MAX_PARTS 10000

struct s3_client;
struct s3_upload;

/* Reads the environment and the AWS files, and makes no request. `options` and `log` may be NULL. */
s3ckpt_status s3_open(struct s3_client **client, const char *bucket, const s3ckpt_s3_options *options,
                      struct log *log, s3ckpt_error *error);
void s3_close(struct s3_client *client);

/* Estimates the store's time from its replies, in milliseconds since 1970. */
int64_t s3_now_ms(struct s3_client *client);
/* Returns the shortest wait among the latest small requests that succeeded, or 0 before the first. */
double s3_latency_seconds(struct s3_client *client);
/* Returns how many connections the measured rate of bulk data calls for, or 0 before any is measured. */
unsigned s3_useful_connections(struct s3_client *client, bool writing);
/* Limits how many requests other than reads begin in a second. Call it before the first request. */
void s3_limit_writes(struct s3_client *client, double per_second);

/* ---- Objects ---- */

/* Continues a CRC32C, which is 0 for no bytes. */
typedef uint32_t s3_crc32c(uint32_t crc, const void *data, size_t size);

struct s3_body {
    const struct iovec *spans;
    size_t span_count;
    uint64_t size;
    uint32_t crc32c;
    s3_crc32c *recompute; /* If the store refuses `crc32c`, this shows whether the bytes changed. */
    bool bulk;            /* Bulk data takes the storage class, and is throttled. */
    const char *label;    /* If this is set, s3_put stores it in the object's metadata. */
};

/* Takes a range's bytes in order, each once. A failure ends the read with that status. */
typedef s3ckpt_status s3_sink(void *user, const void *data, size_t size, s3ckpt_error *error);

s3ckpt_status s3_put(struct s3_client *client, const char *key, const struct s3_body *body,
                     const struct call *call);
/* Reads exactly this range, resuming after a break. An object that is too short is S3CKPT_DAMAGED. */
s3ckpt_status s3_get(struct s3_client *client, const char *key, uint64_t offset, uint64_t size, s3_sink *sink,
                     void *user, const struct call *call);
/* Reads a whole object, and checks the store's checksum of it if any. One over `limit` is S3CKPT_DAMAGED. */
s3ckpt_status s3_load(struct s3_client *client, const char *key, size_t limit, s3_crc32c *crc32c,
                      struct buffer *content, const struct call *call);
/* Finds whether the object has this label. One that is missing, or may not be read, has none. */
s3ckpt_status s3_has_label(struct s3_client *client, const char *key, const char *label, bool *has,
                           const struct call *call);
/* Missing keys are no failure. */
s3ckpt_status s3_delete(struct s3_client *client, const char *const *keys, size_t count,
                        const struct call *call);

/* Begins a multipart upload. A key must have only one uploader at a time. */
s3ckpt_status s3_upload_begin(struct s3_client *client, const char *key, struct s3_upload **upload,
                              const struct call *call);
/*
 * Takes up the upload that `id` names. If that is empty or gone, this begins one and replaces `id`. The
 * object gets the label, of up to 24 characters. s3_upload_end leaves such an upload open. One whose parts
 * are `copied` declares no checksums, since not every store computes them for a copy.
 */
s3ckpt_status s3_upload_resume(struct s3_client *client, const char *key, const char *label, bool copied,
                               struct buffer *id, struct s3_upload **upload, const struct call *call);
bool s3_upload_has_part(struct s3_upload *upload, uint32_t number, uint64_t size);
/* Parts count from 1, and may come in any order from any thread. */
s3ckpt_status s3_upload_part(struct s3_upload *upload, uint32_t number, const struct s3_body *body,
                             const struct call *call);
/* True if both clients talk to one endpoint, so that it might copy between their buckets. */
bool s3_shares_endpoint(const struct s3_client *client, const struct s3_client *other);
/* Has the store copy a range of an object in `source`'s bucket, which the upload's credentials must read. */
s3ckpt_status s3_upload_copy(struct s3_upload *upload, uint32_t number, const struct s3_client *source,
                             const char *key, uint64_t offset, uint64_t size, const struct call *call);
s3ckpt_status s3_upload_complete(struct s3_upload *upload, const struct call *call);
/* Frees the upload, after spending at most a few seconds on aborting what it left open. */
void s3_upload_end(struct s3_upload *upload);
/* An upload that is already gone is no failure. */
s3ckpt_status s3_abort(struct s3_client *client, const char *key, const char *upload_id,
                       const struct call *call);

struct s3_item {
    char *key;
    char *upload_id; /* Only an open upload has one. */
    char *etag;      /* Only a part has one, and a number. */
    uint64_t part;
    uint32_t crc32c; /* This is a part's checksum, if `with_crc` is set. */
    bool with_crc;
    bool folder;
    uint64_t size;
    int64_t modified_ms; /* It is 0 if unknown. */
};

/* A visitor's failure ends the listing with that status. */
typedef s3ckpt_status s3_visitor(void *user, const struct s3_item *item, s3ckpt_error *error);

s3ckpt_status s3_list(struct s3_client *client, const char *prefix, bool shallow, s3_visitor *visit,
                      void *user, const struct call *call);
s3ckpt_status s3_list_parts(struct s3_client *client, const char *key, const char *upload_id,
                            s3_visitor *visit, void *user, const struct call *call);
/* Raises *modified_ms to the time of the upload's newest part. It is S3CKPT_NOT_FOUND unless open here. */
s3ckpt_status s3_date_upload(struct s3_client *client, const char *key, const char *upload_id,
                             int64_t *modified_ms, const struct call *call);
/* Dates each upload by its start. MinIO may list other buckets' too, which s3_date_upload does not find. */
s3ckpt_status s3_list_uploads(struct s3_client *client, const char *prefix, s3_visitor *visit, void *user,
                              const struct call *call);

/* ---- Diagnosis ---- */

/* Finds whether deleted objects live on as versions. If the store denies this, earlier replies decide. */
s3ckpt_status s3_versioning(struct s3_client *client, bool *enabled, const struct call *call);

/* These facts are what the client was told and has since learnt. They hold no secret. */
struct s3_facts {
    char endpoint[512];
    char region[64];
    char credentials[256]; /* It names their source, once some have been found. */
    bool tls, virtual_hosted, answered, sends_md5;
    bool credentials_lapse; /* The credentials are temporary, and cannot be renewed. */
    int64_t clock_offset_ms;
};

void s3_describe(struct s3_client *client, struct s3_facts *facts);
/* Finds credentials now, which the first request otherwise does. */
s3ckpt_status s3_authenticate(struct s3_client *client, const struct call *call);

#endif
