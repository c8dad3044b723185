/* This file opens the directory store, and reads and deletes its objects. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/size.h"
#include "store/dir.h"

#define READ_BYTES (256 * KIB)
#define CLOCK_TOLERANCE_MS 2000

struct open_object {
    struct dir_store *dir;
    const char *key;
    int file;
    uint64_t size;
    struct watchdog *watchdog; /* Whole loads have none, since polling a note is no progress. */
};

static s3ckpt_status open_object(struct open_object *object, const struct call *call)
{
    struct dir_store *dir = object->dir;
    TRY(cancel_check(call->cancel, call->error));
    TRY(dir_key_check(dir, object->key, strlen(object->key), call->error));
    struct stat about = {0};
    int folder, number = dir_open_folder(dir, object->key, WALK_FOLLOW, &folder);
    if (!number) {
        /* Without O_NONBLOCK, opening a named pipe would wait for its writer. */
        object->file = openat(folder, basename(object->key), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
        if (object->file < 0 || fstat(object->file, &about) || fcntl(object->file, F_SETFL, 0))
            number = errno;
        else if (!S_ISREG(about.st_mode))
            number = ENOENT;
        if (number && object->file >= 0)
            close(object->file);
        close(folder);
    }
    if (dir_missing(dir, number))
        return fail(call->error, S3CKPT_NOT_FOUND, "%s/%s does not exist", dir->root, object->key);
    object->size = (uint64_t)about.st_size;
    return number ? dir_fail(dir, "read", object->key, number, call->error) : S3CKPT_OK;
}

static s3ckpt_status too_short(const struct open_object *object, s3ckpt_error *error)
{
    return fail(error, S3CKPT_DAMAGED, "%s/%s is shorter than it should be", object->dir->root, object->key);
}

static s3ckpt_status read_range(const struct open_object *object, uint64_t offset, uint64_t size,
                                store_sink *sink, void *user, const struct call *call)
{
    if (offset > object->size || size > object->size - offset)
        return too_short(object, call->error);
    char *block = malloc(MIN(size + 1, READ_BYTES));
    s3ckpt_status status = block ? S3CKPT_OK : fail_memory(call->error);
    while (size && status == S3CKPT_OK && (status = cancel_check(call->cancel, call->error)) == S3CKPT_OK) {
        size_t piece = MIN(size, READ_BYTES);
        watchdog_enter(object->watchdog, WATCHED_FILE);
        int number = disk_read(object->file, offset, block, piece);
        watchdog_leave(object->watchdog, WATCHED_FILE);
        status = number == ENODATA ? too_short(object, call->error)
                 : number          ? dir_fail(object->dir, "read", object->key, number, call->error)
                                   : sink(user, block, piece, call->error);
        offset += piece;
        size -= piece;
    }
    free(block);
    return status;
}

static s3ckpt_status dir_get(struct store *store, const char *key, uint64_t offset, uint64_t size,
                             store_sink *sink, void *user, const struct call *call)
{
    struct open_object object = {.dir = dir_of(store), .key = key, .watchdog = store->watchdog};
    TRY(open_object(&object, call));
    s3ckpt_status status = read_range(&object, offset, size, sink, user, call);
    close(object.file);
    return status;
}

static s3ckpt_status dir_load(struct store *store, const char *key, size_t limit, struct buffer *buffer,
                              const struct call *call)
{
    struct open_object object = {.dir = dir_of(store), .key = key};
    buffer_truncate(buffer, 0);
    TRY(open_object(&object, call));
    s3ckpt_status status =
        object.size > limit
            ? fail(call->error, S3CKPT_DAMAGED, "%s/%s has %" PRIu64 " bytes, and should have at most %zu",
                   object.dir->root, key, object.size, limit)
            : read_range(&object, 0, object.size, store_append, buffer, call);
    close(object.file);
    return status;
}

/* Deletes the file `name` from the folder of `key`. A folder of that name is no object. */
static int delete_beside(struct dir_store *dir, const char *key, const char *name)
{
    SCOPED(disk_close) int folder = -1;
    int number = dir_open_folder(dir, key, WALK_NO_LINKS, &folder);
    if (!number && unlinkat(folder, name, 0) && errno != EISDIR)
        number = errno;
    return dir_missing(dir, number) ? 0 : number;
}

static bool same_folder(const char *key, const char *other)
{
    size_t length = (size_t)(basename(key) - key);
    return !strncmp(key, other, length) && !strchr(other + length, '/');
}

static s3ckpt_status dir_remove(struct store *store, const char *const *keys, size_t count,
                                const struct call *call)
{
    struct dir_store *dir = dir_of(store);
    for (size_t i = 0; i < count; i++)
        TRY(dir_key_check(dir, keys[i], strlen(keys[i]), call->error));
    for (size_t i = 0; i < count; i++) {
        TRY(cancel_check(call->cancel, call->error));
        int number = delete_beside(dir, keys[i], basename(keys[i]));
        if (!number && (i + 1 == count || !same_folder(keys[i], keys[i + 1])))
            number = dir_tidy_folders(dir, keys[i]);
        if (number)
            return dir_fail(dir, "delete", keys[i], number, call->error);
    }
    return S3CKPT_OK;
}

static s3ckpt_status dir_abort_upload(struct store *store, const char *key, const char *upload_id,
                                      const struct call *call)
{
    struct dir_store *dir = dir_of(store);
    char draft[NAME_MAX + 1];
    TRY(cancel_check(call->cancel, call->error));
    bool folder = !*upload_id && *key && !*basename(key);
    TRY(dir_key_check(dir, key, strlen(key) - folder, call->error));
    if (!folder && (strlen(upload_id) != DRAFT_ID_DIGITS || strchr(upload_id, '/') ||
                    dir_draft_name(draft, key, upload_id)))
        return S3CKPT_OK; /* No upload can have such an id. */
    int number = folder ? 0 : delete_beside(dir, key, draft);
    if (!number)
        number = dir_tidy_folders(dir, key);
    return number ? dir_fail(dir, "abort the upload of", key, number, call->error) : S3CKPT_OK;
}

/* A file server stamps files by its own clock, and a fresh stamp shows how far that is from ours. */
void dir_read_clock(struct dir_store *dir, int file, int64_t before_ms)
{
    struct stat fresh;
    if (fstat(file, &fresh))
        return;
    /* A client can set the time of modification, but only the server sets the time of the last change. */
    if (fresh.st_ctim.tv_sec > 0 && fresh.st_ctim.tv_sec < fresh.st_mtim.tv_sec)
        fresh.st_mtim = fresh.st_ctim;
    int64_t stamp = dir_modified_ms(&fresh), after_ms = clock_wall_ms();
    bool agrees = !stamp || (stamp > before_ms - CLOCK_TOLERANCE_MS && stamp < after_ms + CLOCK_TOLERANCE_MS);
    atomic_store(&dir->clock_offset_ms, agrees ? 0 : stamp - after_ms);
}

/* Touches the root, which needs no space. If that is refused, the root's old timestamp is used. */
static void dir_check_clock(struct store *store)
{
    SCOPED(disk_close) int root = -1;
    if (dir_open_folder(dir_of(store), "", WALK_FOLLOW, &root))
        return;
    int64_t before_ms = clock_wall_ms();
    futimens(root, NULL);
    dir_read_clock(dir_of(store), root, before_ms);
}

static int64_t dir_now_ms(struct store *store)
{
    return clock_wall_ms() + atomic_load(&dir_of(store)->clock_offset_ms);
}

static bool dir_keeps_versions(struct store *store, const struct call *call)
{
    (void)store, (void)call;
    return false;
}

static void dir_close(struct store *store)
{
    free(store);
}

static const struct store_ops dir_ops = {
    .put = dir_put,
    .get = dir_get,
    .load = dir_load,
    .list = dir_list,
    .remove = dir_remove,
    .upload_begin = dir_upload_begin,
    .upload_part = dir_upload_part,
    .upload_complete = dir_upload_complete,
    .upload_end = dir_upload_end,
    .list_uploads = dir_list_uploads,
    .abort_upload = dir_abort_upload,
    .now_ms = dir_now_ms,
    .check_clock = dir_check_clock,
    .keeps_versions = dir_keeps_versions,
    .close = dir_close,
};

/* This is realpath for a path whose last parts may not exist yet. */
static int resolve(char root[PATH_MAX], const char *path)
{
    if (!realpath(*path == '/' ? "/" : ".", root))
        return errno;
    for (size_t size; *path; path += size + (path[size] == '/')) {
        char joined[PATH_MAX];
        size = strcspn(path, "/");
        if (size <= 2 && strspn(path, ".") == size) {
            char *slash = strrchr(root, '/');
            if (size == 2 && slash)
                slash[slash == root] = '\0';
        } else if (!text_print(joined, sizeof joined, "%s/%.*s", root[1] ? root : "", (int)size, path)) {
            return ENAMETOOLONG;
        } else if (!realpath(joined, root)) {
            struct stat link;
            /* A link that leads nowhere is more likely a missing mount than a place to create. */
            if (errno != ENOENT)
                return errno;
            if (!lstat(joined, &link) && S_ISLNK(link.st_mode))
                return ENOENT;
            text_print(root, PATH_MAX, "%s", joined);
        }
    }
    return 0;
}

s3ckpt_status dir_store_open(struct store **store, const char *path, s3ckpt_error *error)
{
    *store = NULL;
    if (!*path)
        return fail(error, S3CKPT_INVALID, "the root is empty: give s3://bucket/prefix or a directory");
    struct dir_store *dir = calloc(1, sizeof *dir);
    if (!dir)
        return fail_memory(error);
    int number = resolve(dir->root, path);
    if (number) {
        free(dir);
        return fail_system(error, number, "cannot follow the path %s to a directory", path);
    }
    dir->store = (struct store){.ops = &dir_ops, .url = dir->root};
    *store = &dir->store;
    return S3CKPT_OK;
}
