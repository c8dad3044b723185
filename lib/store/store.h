/*
 * A store holds objects, in S3 or in a directory. Keys are relative to the root and use "/".
 *
 * Every operation blocks, honours its call's cancel, retries what is transient, and may run on many threads
 * at once. A write that failed may still land, now or later. S3CKPT_NOT_FOUND means a missing key and nothing
 * else: a missing bucket is S3CKPT_IO_ERROR. A write that a full disk or a quota refuses is S3CKPT_IO_ERROR
 * with ENOSPC or EDQUOT in the error's `system_error`. A full store still reads, lists and deletes.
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

/* A body is sent from where its spans lie. The store checks the CRC32C of the whole body if it can. */
struct store_body {
    const struct iovec *spans;
    size_t span_count;
    uint64_t size;
    uint32_t crc32c;
    bool bulk; /* This marks tensor data, to which the storage class applies. */
};

/* A sink gets each byte of a range once and in order, even across retries. If it fails, so does the read. */
typedef s3ckpt_status store_sink(void *user, const void *data, size_t size, s3ckpt_error *error);

/* This sink appends to the struct buffer that is its `user`. */
store_sink store_append;

struct store_range {
    struct store *store;
    const char *key;
    uint64_t offset, size;
};

struct store_item {
    const char *key; /* The key of a folder ends in "/". */
    bool folder;
    uint64_t size;
    int64_t modified_ms;   /* This is by the store's clock, or 0. For an upload it is the last activity. */
    const char *upload_id; /* Only an open upload has this. */
};

/* A visitor gets items in any order, on the calling thread. If it fails, so does the listing. */
typedef s3ckpt_status store_visitor(void *user, const struct store_item *item, s3ckpt_error *error);

/* `s3ckpt doctor` prints these facts about a remote store. They hold no secret. */
struct store_facts {
    char endpoint[640];     /* This tells the address and the region, in words. */
    char credentials[256];  /* This tells where the credentials came from. */
    bool credentials_lapse; /* The credentials are temporary, and their source cannot renew them. */
    bool sends_md5;         /* The store does not check CRC32C, so uploads carry an MD5. */
};

struct store_ops {
    /* Stores an object atomically and durably. */
    s3ckpt_status (*put)(struct store *, const char *key, const struct store_body *, const struct call *);
    /* Reads exactly this range, of at least one byte. An object that is too short is S3CKPT_DAMAGED. */
    s3ckpt_status (*get)(struct store *, const char *key, uint64_t offset, uint64_t size, store_sink *,
                         void *user, const struct call *);
    /* Replaces the buffer's content by a whole object. One of over `limit` bytes is S3CKPT_DAMAGED. */
    s3ckpt_status (*load)(struct store *, const char *key, size_t limit, struct buffer *,
                          const struct call *);
    /*
     * Lists the keys that start with `prefix`, which need not end at a "/". A shallow listing gives
     * everything past a further "/" as one folder, which may turn out to be empty.
     */
    s3ckpt_status (*list)(struct store *, const char *prefix, bool shallow, store_visitor *, void *user,
                          const struct call *);
    /* Deletes any number of keys, in any order. A key that is missing is no failure. */
    s3ckpt_status (*remove)(struct store *, const char *const *keys, size_t count, const struct call *);

    /* These four make a multipart upload. Use them through store/upload.h, which has the rules. */
    s3ckpt_status (*upload_begin)(struct store *, const char *key, uint64_t part_size, struct store_upload **,
                                  const struct call *);
    s3ckpt_status (*upload_part)(struct store_upload *, uint32_t number, const struct store_body *,
                                 const struct call *);
    s3ckpt_status (*upload_complete)(struct store_upload *, const struct call *);
    /* Frees the upload. If it was not completed, this first spends at most a few seconds on aborting it. */
    void (*upload_end)(struct store_upload *);
    /*
     * Lists the open uploads under `prefix`, whoever began them. A directory also lists the files that a put
     * left half done, and empty folders, which have `folder` set. abort_upload removes any of these.
     */
    s3ckpt_status (*list_uploads)(struct store *, const char *prefix, store_visitor *, void *user,
                                  const struct call *);
    s3ckpt_status (*abort_upload)(struct store *, const char *key, const char *upload_id,
                                  const struct call *);

    /* Returns the store's time in milliseconds since 1970, as replies have shown it, without a request. */
    int64_t (*now_ms)(struct store *);
    /* Updates now_ms without writing an object. It is NULL where every reply shows the time. */
    void (*check_clock)(struct store *);
    /* True if deletes leave old versions. If the store will not say, this sets the error and is false. */
    bool (*keeps_versions)(struct store *, const struct call *);
    void (*close)(struct store *);

    /* Only a store that is reached over a network has the rest. */

    /* These two make no request. They tell what recent replies showed, or 0 if there were too few. */
    double (*latency_seconds)(struct store *);
    unsigned (*useful_connections)(struct store *, bool writing);
    /* Limits how many requests other than reads begin in a second. Call it before any request. */
    void (*limit_writes)(struct store *, double per_second);
    /* Finds credentials now, which the first request otherwise does. */
    s3ckpt_status (*authenticate)(struct store *, const struct call *);
    void (*describe)(struct store *, struct store_facts *);
    /*
     * Raises *modified_ms to the time of an open upload's newest part, which list_uploads has left out. Fails
     * with S3CKPT_NOT_FOUND if there is no such upload. uploads_list in series/uploads.h makes both calls.
     */
    s3ckpt_status (*date_upload)(struct store *, const char *key, const char *upload_id, int64_t *modified_ms,
                                 const struct call *);

    /* A label is a short text in an object's metadata. An object that may not be read has none. */
    s3ckpt_status (*put_labelled)(struct store *, const char *key, const char *label,
                                  const struct store_body *, const struct call *);
    s3ckpt_status (*has_label)(struct store *, const char *key, const char *label, bool *has,
                               const struct call *);
    /*
     * Takes up the upload that `id` names. If that is empty or gone, this begins one with the label, and
     * replaces `id`. upload_end does not abort such an upload. With `copied`, its parts come by upload_copy.
     */
    s3ckpt_status (*upload_resume)(struct store *, const char *key, const char *label, bool copied,
                                   struct buffer *id, struct store_upload **, const struct call *);
    bool (*upload_has_part)(struct store_upload *, uint32_t number, uint64_t size);
    /* Both stores are of this kind. Copying works only if they share a server, and even then it may be
     * refused. */
    bool (*shares_server)(struct store *, struct store *other);
    s3ckpt_status (*upload_copy)(struct store_upload *, uint32_t number, const struct store_range *,
                                 const struct call *);

    /* Only a cache has this. Bytes that it gave have failed their check, so it must drop its copies. */
    void (*forget)(struct store *);
};

/* An implementation embeds this as its first member. */
struct store {
    const struct store_ops *ops;
    const char *url;           /* This is s3://bucket/prefix or an absolute path, with no trailing slash. */
    struct watchdog *watchdog; /* If this is set, it is told of file accesses, which have no deadline. */
};

/*
 * Refuses a mistyped root or destination, which could name some other place. It does no I/O. A path that
 * starts with "./" is never taken for a URL, and a final slash protects a name that really ends in a space.
 */
s3ckpt_status location_check(const char *location, s3ckpt_error *error);

/* Opens a store without making a request or creating anything. A missing directory lists as empty. */
s3ckpt_status store_open(struct store **store, const char *url, const s3ckpt_s3_options *options,
                         struct log *log, s3ckpt_error *error);

/* Returns how many writes a second one rank may make, so that all together stay within what S3 takes. */
double store_write_share(int world_size, bool coordinator);

/* True if its latest small requests have all been as slow as a cloud store's. It makes no request. */
bool store_is_distant(struct store *store);

/* Call this before judging ages by now_ms. If the store's time is unknown, now_ms errs on the early side. */
void store_check_clock(struct store *store);

/* True if the error says that the store has no room. */
bool store_is_full(const s3ckpt_error *error);

/* Stores a small object of metadata. */
s3ckpt_status store_put_bytes(struct store *store, const char *key, const void *data, size_t size,
                              const struct call *call);

/* True if the store is reached over a network. */
bool store_is_remote(const struct store *store);

/* True if the store's server also holds the other store, and so might copy from it. */
bool store_shares_server(struct store *store, struct store *other);

/* Call this before reading again what has failed its check. */
void store_forget(struct store *store);

#endif
