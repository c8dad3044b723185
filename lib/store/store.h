/*
 * Where objects live: S3 or a directory. Keys are relative to the root and use "/".
 *
 * Every operation blocks, honours its call's cancel, retries what is transient, and may run on many threads
 * at once. A write that failed may still land, now or later. S3CKPT_NOT_FOUND means a missing key and nothing
 * else: a missing bucket is S3CKPT_IO_ERROR. A write that a full disk or a quota refuses is S3CKPT_IO_ERROR
 * with ENOSPC or EDQUOT in the error's `system_error`, from any store. A full store still reads, lists and
 * deletes.
 */
#ifndef STORE_STORE_H
#define STORE_STORE_H

#include <sys/uio.h>

#include "base/call.h"
#include "base/log.h"

#define STORE_MIN_PART (5u << 20)
#define STORE_MAX_PARTS 10000

struct store;
struct store_upload;

/* Bytes to send, from where they lie. The store checks the CRC32C of them all where it can. */
struct store_body {
    const struct iovec *spans;
    size_t span_count;
    uint64_t size;
    uint32_t crc32c;
    bool bulk; /* tensor data, which takes the storage class */
};

/* Takes a range's bytes in order, each once, also across retries. A failure ends the read with that status.
 */
typedef s3ckpt_status store_sink(void *user, const void *data, size_t size, s3ckpt_error *error);

struct store_item {
    const char *key; /* a folder's ends in "/" */
    bool folder;
    uint64_t size;
    int64_t modified_ms;   /* by the store's clock; of an open upload, its last activity; 0 if unknown */
    const char *upload_id; /* of an open upload */
};

/* Items come in no order, on the calling thread. A failure ends the listing with that status. */
typedef s3ckpt_status store_visitor(void *user, const struct store_item *item, s3ckpt_error *error);

/* What `s3ckpt doctor` tells about a remote store. It holds no secret. */
struct store_facts {
    char endpoint[640];     /* The address and region, in words. */
    char credentials[256];  /* Where the credentials came from. */
    bool credentials_lapse; /* The credentials are temporary, and their source cannot renew them. */
    bool sends_md5;         /* The store does not check CRC32C, so uploads carry an MD5. */
};

struct store_ops {
    /* Atomic and durable. */
    s3ckpt_status (*put)(struct store *, const char *key, const struct store_body *, const struct call *);
    /* Exactly this range, of at least one byte. An object that ends before it does is S3CKPT_DAMAGED. */
    s3ckpt_status (*get)(struct store *, const char *key, uint64_t offset, uint64_t size, store_sink *,
                         void *user, const struct call *);
    /* Replaces the buffer's content by a whole object. One of over `limit` bytes is S3CKPT_DAMAGED. */
    s3ckpt_status (*load)(struct store *, const char *key, size_t limit, struct buffer *,
                          const struct call *);
    /*
     * Keys that start with `prefix`, which need not end at a "/". A shallow listing gives what lies past a
     * further "/" as one folder, which may turn out empty.
     */
    s3ckpt_status (*list)(struct store *, const char *prefix, bool shallow, store_visitor *, void *user,
                          const struct call *);
    /* Any number of keys, in batches, in no order. Missing ones are no failure. */
    s3ckpt_status (*remove)(struct store *, const char *const *keys, size_t count, const struct call *);

    /* Parts count from 1, come in any order from any thread, and all but the last have `part_size` bytes. */
    s3ckpt_status (*upload_begin)(struct store *, const char *key, uint64_t part_size, struct store_upload **,
                                  const struct call *);
    s3ckpt_status (*upload_part)(struct store_upload *, uint32_t number, const struct store_body *,
                                 const struct call *);
    s3ckpt_status (*upload_complete)(struct store_upload *, const struct call *);
    /* Frees the upload, after aborting it, within a few seconds, if it was not completed. */
    void (*upload_end)(struct store_upload *);
    /* Open uploads under `prefix`, whoever began them. In a directory, also files that a put left half done,
     * and empty folders, which have `folder` set and are removed by abort_upload.
     */
    s3ckpt_status (*list_uploads)(struct store *, const char *prefix, store_visitor *, void *user,
                                  const struct call *);
    s3ckpt_status (*abort_upload)(struct store *, const char *key, const char *upload_id,
                                  const struct call *);

    /* Milliseconds since 1970 by the store's clock, as far as its replies have shown it. No request. */
    int64_t (*now_ms)(struct store *);
    /* Brings now_ms up to date without writing an object. NULL where every reply shows the time. */
    void (*check_clock)(struct store *);
    /* True if deletes leave old versions behind. If the store will not say, it sets the error and is false.
     */
    bool (*keeps_versions)(struct store *, const struct call *);
    void (*close)(struct store *);

    /* Only a store that is reached over a network has the rest. */

    /* Returns the shortest wait for a reply so far, or 0 before the first. It makes no request. */
    double (*quickest_seconds)(struct store *);
    /* Finds credentials now, which the first request otherwise does. */
    s3ckpt_status (*authenticate)(struct store *, const struct call *);
    void (*describe)(struct store *, struct store_facts *);
};

/* An implementation embeds this as its first member. */
struct store {
    const struct store_ops *ops;
    const char *url; /* canonical, with no trailing slash: s3://bucket/prefix, or an absolute path */
    struct watchdog *watchdog; /* The root may set it, to hear of data transfers that have no deadline. */
};

/* Makes no request and creates nothing. A directory that does not exist lists as empty. */
s3ckpt_status store_open(struct store **store, const char *url, const s3ckpt_s3_options *options,
                         struct log *log, s3ckpt_error *error);

/* Whether its replies so far have all been as slow as a cloud store's. No request. */
bool store_is_distant(struct store *store);

/* Call it before judging ages by now_ms. If the store's time cannot be had, now_ms falls behind it. */
void store_check_clock(struct store *store);

/* Whether this failure says that the store has no room. */
bool store_is_full(const s3ckpt_error *error);

/* A put of one span of metadata. */
s3ckpt_status store_put_bytes(struct store *store, const char *key, const void *data, size_t size,
                              const struct call *call);

#endif
