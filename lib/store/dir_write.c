/* This file writes objects into a directory. A put is an upload of one part. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/random.h"
#include "base/size.h"
#include "codec/crc32c.h"
#include "store/dir.h"

#define CREATE_ATTEMPTS 1000
#define BATCH_SPANS 64
#define BATCH_BYTES MIB /* A batch is small enough to stay in the cache after its checksum is taken. */
#define PART_ABSENT UINT64_MAX

struct store_upload {
    struct dir_store *dir;
    int folder, file;
    uint64_t part_size;
    char draft[NAME_MAX + 1];
    char key[PATH_MAX];

    pthread_mutex_t lock; /* The lock guards the members below. */
    ARRAY(uint64_t) part_sizes;
    bool renamed;
    int sync_error; /* This is kept, since a second fsync would not report the pages that the first lost. */
};

/* Creates a file beside `key`, and opens its folder too. */
static int create_beside(struct dir_store *dir, const char *key, const char *name, int *folder, int *file)
{
    int number = ENOENT;
    /* A deleter may remove the folder while it is still empty. */
    for (int attempt = 0; dir_absent(number) && attempt < CREATE_ATTEMPTS; attempt++) {
        if ((number = dir_open_folder(dir, key, WALK_CREATE, folder)))
            continue;
        int64_t before_ms = clock_wall_ms();
        *file = descriptor_open(*folder, name, O_WRONLY | O_CREAT | O_EXCL, 0666);
        if (*file >= 0) {
            dir_read_clock(dir, *file, before_ms);
            return 0;
        }
        number = errno;
        close(*folder);
    }
    dir_tidy_folders(dir, key);
    return number;
}

s3ckpt_status dir_upload_begin(struct store *store, const char *key, uint64_t part_size,
                               struct store_upload **upload, const struct call *call)
{
    struct dir_store *dir = dir_of(store);
    char id[DRAFT_ID_DIGITS + 1];
    *upload = NULL;
    TRY(cancel_check(call->cancel, call->error));
    TRY(dir_key_check(dir, key, strlen(key), call->error));
    TRY(random_hex(id, DRAFT_ID_DIGITS, call->error));
    struct store_upload *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_memory(call->error);
    *fresh = (struct store_upload){.dir = dir, .part_size = part_size, .lock = PTHREAD_MUTEX_INITIALIZER};
    text_print(fresh->key, sizeof fresh->key, "%s", key);

    int number = dir_draft_name(fresh->draft, key, id);
    if (!number)
        number = create_beside(dir, key, fresh->draft, &fresh->folder, &fresh->file);
    if (number) {
        free(fresh);
        return dir_fail(dir, "write", key, number, call->error);
    }
    *upload = fresh;
    return S3CKPT_OK;
}

static int write_all(int file, struct iovec *spans, int count, uint64_t offset)
{
    while (count) {
        ssize_t written = pwritev(file, spans, count, (off_t)offset);
        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0)
            return written ? errno : EIO;
        size_t left = (size_t)written;
        offset += left;
        for (; count && left >= spans->iov_len; spans++, count--)
            left -= spans->iov_len;
        if (count)
            *spans = (struct iovec){(char *)spans->iov_base + left, spans->iov_len - left};
    }
    return 0;
}

static s3ckpt_status write_body(struct store_upload *upload, const struct store_body *body, uint64_t offset,
                                const struct call *call)
{
    uint64_t done = 0;
    uint32_t crc = 0;
    for (size_t span = 0, within = 0; span < body->span_count;) {
        TRY(cancel_check(call->cancel, call->error));
        struct iovec batch[BATCH_SPANS];
        int count = 0;
        size_t bytes = 0;
        while (span < body->span_count && count < BATCH_SPANS && bytes < BATCH_BYTES) {
            size_t size = MIN(body->spans[span].iov_len - within, BATCH_BYTES - bytes);
            if (size) {
                batch[count] = (struct iovec){(char *)body->spans[span].iov_base + within, size};
                crc = crc32c(crc, batch[count++].iov_base, size);
            }
            bytes += size;
            if ((within += size) == body->spans[span].iov_len)
                span++, within = 0;
        }
        if (bytes > body->size - done)
            return fail(call->error, S3CKPT_INVALID, "the body of %s is longer than its size", upload->key);
        struct watchdog *watchdog = body->bulk ? upload->dir->store.watchdog : NULL;
        watchdog_enter(watchdog, WATCHED_FILE);
        int number = write_all(upload->file, batch, count, offset + done);
        watchdog_leave(watchdog, WATCHED_FILE);
        if (number)
            return dir_fail(upload->dir, "write", upload->key, number, call->error);
        done += bytes;
    }
    if (done != body->size || crc != body->crc32c)
        return fail(call->error, S3CKPT_IO_ERROR,
                    "the bytes for %s/%s do not match their checksum. Was the state changed during the save?",
                    upload->dir->root, upload->key);
    return S3CKPT_OK;
}

static bool set_part_size(struct store_upload *upload, uint32_t number, uint64_t size)
{
    bool room = true;
    LOCKED(&upload->lock);
    while (room && upload->part_sizes.count < number)
        room = array_push(&upload->part_sizes, PART_ABSENT);
    if (room)
        upload->part_sizes.items[number - 1] = size;
    return room;
}

s3ckpt_status dir_upload_part(struct store_upload *upload, uint32_t number, const struct store_body *body,
                              const struct call *call)
{
    off_t start, end;
    if (number < 1 || number > STORE_MAX_PARTS || body->size > upload->part_size || upload->renamed ||
        !checked_mul(number - 1, upload->part_size, &start) || !checked_add(start, body->size, &end))
        return fail(call->error, S3CKPT_INVALID,
                    "part %" PRIu32 " of %" PRIu64 " bytes has no place in %s/%s", number, body->size,
                    upload->dir->root, upload->key);
    /* Past this limit the kernel would send the trainer SIGXFSZ. */
    struct rlimit limit;
    if (!getrlimit(RLIMIT_FSIZE, &limit) && (rlim_t)end > limit.rlim_cur)
        return dir_fail(upload->dir, "write", upload->key, EFBIG, call->error);
    if (!set_part_size(upload, number, PART_ABSENT))
        return fail_memory(call->error);
    TRY(write_body(upload, body, (uint64_t)start, call));
    /* Start writing back now, so that the final sync is short. That sync reports any error. */
    sync_file_range(upload->file, start, end - start, SYNC_FILE_RANGE_WRITE);
    set_part_size(upload, number, body->size);
    return S3CKPT_OK;
}

s3ckpt_status dir_upload_complete(struct store_upload *upload, const struct call *call)
{
    TRY(cancel_check(call->cancel, call->error));
    size_t count = upload->part_sizes.count, whole = 0;
    while (whole + 1 < count && upload->part_sizes.items[whole] == upload->part_size)
        whole++;
    if (whole + 1 != count || upload->part_sizes.items[whole] == PART_ABSENT)
        return fail(call->error, S3CKPT_INVALID, "cannot complete %s/%s: part %zu is missing or short",
                    upload->dir->root, upload->key, whole + 1);

    off_t size = (off_t)(whole * upload->part_size + upload->part_sizes.items[whole]);
    if (!upload->sync_error && (ftruncate(upload->file, size) || fsync(upload->file)))
        upload->sync_error = errno;
    int number = upload->sync_error;
    if (!number && !upload->renamed) {
        upload->renamed = !renameat(upload->folder, upload->draft, upload->folder, basename(upload->key));
        number = upload->renamed ? 0 : errno;
    }
    if (dir_absent(number))
        return fail(call->error, S3CKPT_IO_ERROR,
                    "the upload of %s/%s was aborted by another process. Give pruning a longer grace period",
                    upload->dir->root, upload->key);
    if (!number)
        number = upload->sync_error = dir_sync_folders(upload->dir, upload->key, upload->folder);
    return number ? dir_fail(upload->dir, "write", upload->key, number, call->error) : S3CKPT_OK;
}

void dir_upload_end(struct store_upload *upload)
{
    if (!upload)
        return;
    close(upload->file);
    if (!upload->renamed) {
        unlinkat(upload->folder, upload->draft, 0);
        dir_tidy_folders(upload->dir, upload->key);
    }
    close(upload->folder);
    pthread_mutex_destroy(&upload->lock);
    free(upload->part_sizes.items);
    free(upload);
}

/* A new, empty file is whole at once, so it needs no draft that a killed writer would leave behind. */
static int create_empty(struct dir_store *dir, const char *key)
{
    int folder, file, number = create_beside(dir, key, basename(key), &folder, &file);
    if (number)
        return number;
    number = fsync(file) ? errno : dir_sync_folders(dir, key, folder);
    close(file);
    close(folder);
    return number;
}

s3ckpt_status dir_put(struct store *store, const char *key, const struct store_body *body,
                      const struct call *call)
{
    if (!body->size) {
        TRY(cancel_check(call->cancel, call->error));
        TRY(dir_key_check(dir_of(store), key, strlen(key), call->error));
        int number = create_empty(dir_of(store), key);
        if (number != EEXIST)
            return number ? dir_fail(dir_of(store), "write", key, number, call->error) : S3CKPT_OK;
    }
    struct store_upload *upload;
    s3ckpt_status status = dir_upload_begin(store, key, body->size, &upload, call);
    if (!upload)
        return status;
    status = dir_upload_part(upload, 1, body, call);
    if (status == S3CKPT_OK)
        status = dir_upload_complete(upload, call);
    dir_upload_end(upload);
    return status;
}
