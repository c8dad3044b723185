#include "test/support/saboteur.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/table.h"
#include "format/keys.h"

enum operation { PUT, GET, LOAD, FOUND, LIST, REMOVE, BEGIN, PART, COMPLETE, UPLOADS, ABORT };
static const char *const names[] = {"put",   "get",  "load",     "found",   "list", "remove",
                                    "begin", "part", "complete", "uploads", "abort"};

static struct {
    struct store *store;
    const struct store_ops *real;
    struct store_ops ops;
    enum sabotage sabotage;
    size_t at;
    void (*seen)(const char *operation, const char *key, bool struck);

    pthread_mutex_t lock;
    size_t count;
    struct table polls;
} self = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* The write that has yet to land. */
static struct {
    ARRAY(char *) keys;
    struct buffer body;
    bool put;
    _Atomic(struct store_upload *) upload;
} late;

static bool counts(enum operation operation, const char *key)
{
    if (strncmp(key, NOTES_FOLDER, strlen(NOTES_FOLDER)) != 0)
        return true;
    if (strstr(key, "/alive/") && operation != REMOVE)
        return false;
    if (operation != LOAD && operation != LIST)
        return true;
    size_t known = self.polls.keys.count, number;
    return table_intern(&self.polls, key, strlen(key), &number) && number == known;
}

/* One of NONE, FAIL, LOSE and DELAY, if the process lives. */
static enum sabotage fate(enum operation operation, const char *key)
{
    pthread_mutex_lock(&self.lock);
    enum sabotage sabotage = SABOTAGE_NONE;
    if (counts(operation, key)) {
        sabotage = ++self.count == self.at ? self.sabotage : SABOTAGE_NONE;
        self.seen(names[operation], key, sabotage != SABOTAGE_NONE);
    }
    if (sabotage == SABOTAGE_KILL || sabotage == SABOTAGE_FREEZE) {
        raise(sabotage == SABOTAGE_KILL ? SIGKILL : SIGSTOP);
        sabotage = SABOTAGE_NONE;
    }
    if (self.sabotage == SABOTAGE_OUTAGE && self.count >= self.at)
        sabotage = SABOTAGE_FAIL;
    pthread_mutex_unlock(&self.lock);
    return sabotage;
}

static s3ckpt_status sabotaged(const struct call *call)
{
    return fail(call->error, S3CKPT_IO_ERROR, "sabotaged");
}

#define PERFORM(sabotage, call, request)                                                                     \
    ((sabotage) == SABOTAGE_NONE   ? (request)                                                               \
     : (sabotage) == SABOTAGE_LOSE ? ((void)(request), sabotaged(call))                                      \
                                   : sabotaged(call))

static void keep_key(const char *key)
{
    char *copy = strdup(key);
    if (!copy || !array_push(&late.keys, copy))
        abort();
}

static s3ckpt_status put(struct store *store, const char *key, const struct store_body *body,
                         const struct call *call)
{
    enum sabotage sabotage = fate(PUT, key);
    if (sabotage == SABOTAGE_DELAY) {
        late.put = true;
        keep_key(key);
        for (size_t i = 0; i < body->span_count; i++)
            buffer_append(&late.body, body->spans[i].iov_base, body->spans[i].iov_len);
    }
    return PERFORM(sabotage, call, self.real->put(store, key, body, call));
}

static s3ckpt_status get(struct store *store, const char *key, uint64_t offset, uint64_t size,
                         store_sink *sink, void *user, const struct call *call)
{
    enum sabotage sabotage = fate(GET, key);
    return PERFORM(sabotage, call, self.real->get(store, key, offset, size, sink, user, call));
}

static s3ckpt_status load(struct store *store, const char *key, size_t limit, struct buffer *buffer,
                          const struct call *call)
{
    enum sabotage sabotage = fate(LOAD, key);
    TRY(PERFORM(sabotage, call, self.real->load(store, key, limit, buffer, call)));
    bool note = strncmp(key, NOTES_FOLDER, strlen(NOTES_FOLDER)) == 0;
    return note && fate(FOUND, key) ? sabotaged(call) : S3CKPT_OK;
}

static s3ckpt_status list(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                          void *user, const struct call *call)
{
    enum sabotage sabotage = fate(LIST, prefix);
    return PERFORM(sabotage, call, self.real->list(store, prefix, shallow, visit, user, call));
}

static s3ckpt_status remove_keys(struct store *store, const char *const *keys, size_t count,
                                 const struct call *call)
{
    enum sabotage sabotage = fate(REMOVE, count ? keys[0] : "");
    for (size_t i = 0; sabotage == SABOTAGE_DELAY && i < count; i++)
        keep_key(keys[i]);
    return PERFORM(sabotage, call, self.real->remove(store, keys, count, call));
}

static s3ckpt_status upload_begin(struct store *store, const char *key, uint64_t part_size,
                                  struct store_upload **upload, const struct call *call)
{
    static struct store_upload *orphan;
    enum sabotage sabotage = fate(BEGIN, key);
    return PERFORM(sabotage, call,
                   self.real->upload_begin(store, key, part_size, sabotage ? &orphan : upload, call));
}

static s3ckpt_status upload_part(struct store_upload *upload, uint32_t number, const struct store_body *body,
                                 const struct call *call)
{
    enum sabotage sabotage = fate(PART, "");
    return PERFORM(sabotage, call, self.real->upload_part(upload, number, body, call));
}

static s3ckpt_status upload_complete(struct store_upload *upload, const struct call *call)
{
    enum sabotage sabotage = fate(COMPLETE, "");
    if (sabotage == SABOTAGE_DELAY)
        late.upload = upload;
    return PERFORM(sabotage, call, self.real->upload_complete(upload, call));
}

static void upload_end(struct store_upload *upload)
{
    if (upload != late.upload)
        self.real->upload_end(upload);
}

static s3ckpt_status list_uploads(struct store *store, const char *prefix, store_visitor *visit, void *user,
                                  const struct call *call)
{
    enum sabotage sabotage = fate(UPLOADS, prefix);
    return PERFORM(sabotage, call, self.real->list_uploads(store, prefix, visit, user, call));
}

static s3ckpt_status abort_upload(struct store *store, const char *key, const char *upload_id,
                                  const struct call *call)
{
    enum sabotage sabotage = fate(ABORT, key);
    return PERFORM(sabotage, call, self.real->abort_upload(store, key, upload_id, call));
}

void saboteur_arm(struct store *store, enum sabotage sabotage, size_t at,
                  void (*seen)(const char *operation, const char *key, bool struck))
{
    self.store = store;
    self.real = store->ops;
    self.sabotage = sabotage;
    self.at = at;
    self.seen = seen;
    self.ops = (struct store_ops){.put = put,
                                  .get = get,
                                  .load = load,
                                  .list = list,
                                  .remove = remove_keys,
                                  .upload_begin = upload_begin,
                                  .upload_part = upload_part,
                                  .upload_complete = upload_complete,
                                  .upload_end = upload_end,
                                  .list_uploads = list_uploads,
                                  .abort_upload = abort_upload,
                                  .now_ms = self.real->now_ms,
                                  .keeps_versions = self.real->keeps_versions,
                                  .close = self.real->close};
    store->ops = &self.ops;
}

void saboteur_land(void)
{
    const struct call call = {0};
    if (late.upload)
        self.real->upload_complete(late.upload, &call);
    else if (late.put)
        store_put_bytes(self.store, late.keys.items[0], late.body.data, late.body.size, &call);
    else if (late.keys.count)
        self.real->remove(self.store, (const char *const *)late.keys.items, late.keys.count, &call);
}
