/* This file treats keys as paths: it checks them, and makes, syncs and removes their folders. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "store/dir.h"

s3ckpt_status dir_key_check(const struct dir_store *dir, const char *key, size_t length, s3ckpt_error *error)
{
    for (size_t at = 0, size; at <= length; at += size + 1) {
        size = strcspn(key + at, "/");
        bool dots = size <= 2 && strspn(key + at, ".") == size;
        if (dots || size > NAME_MAX || length >= PATH_MAX ||
            !strncmp(key + at, DRAFT_PREFIX, strlen(DRAFT_PREFIX)))
            return fail(error, S3CKPT_INVALID,
                        "\"%.200s\" cannot name an object in %s: no part of it may be empty, \".\", \"..\", "
                        "over %d bytes long, or start with " DRAFT_PREFIX,
                        key, dir->root, NAME_MAX);
    }
    return S3CKPT_OK;
}

int dir_draft_name(char to[NAME_MAX + 1], const char *key, const char *id)
{
    return text_print(to, NAME_MAX + 1, DRAFT_PREFIX "%s-%s", id, basename(key)) ? 0 : ENAMETOOLONG;
}

int64_t dir_modified_ms(const struct stat *file)
{
    int64_t seconds = file->st_mtim.tv_sec;
    return seconds < 0 || seconds >= INT64_MAX / 1000 ? 0 : seconds * 1000 + file->st_mtim.tv_nsec / 1000000;
}

bool dir_absent(int number)
{
    return number == ENOENT || number == ESTALE;
}

bool dir_missing(const struct dir_store *dir, int number)
{
    return number == ENOENT || (number == ESTALE && !access(dir->root, R_OK));
}

static const char *remedy(int number)
{
    switch (number) {
    case ENOSPC:
    case EDQUOT:
        return ". The store is full; free some space with `s3ckpt prune` or `s3ckpt rm`, or keep fewer "
               "checkpoints";
    case EACCES:
    case EPERM:
    case EROFS:
        return ". Check the folder's permissions, or choose another";
    case EFBIG:
        return ". Raise the limit on file sizes (ulimit -f), or choose another file system";
    case ELOOP:
        return ". Nothing is written or deleted through a symbolic link below the root: move what it points "
               "to into its place";
    case ENOTDIR:
    case EISDIR:
        return ". A file stands where a folder must be, or the reverse: move it, or choose another path";
    default:
        return "";
    }
}

s3ckpt_status dir_fail(const struct dir_store *dir, const char *verb, const char *key, int number,
                       s3ckpt_error *error)
{
    s3ckpt_status status = number == EACCES || number == EPERM ? S3CKPT_DENIED : S3CKPT_IO_ERROR;
    error_set_system(error, number, "cannot %s %s/%s", verb, dir->root, key);
    error_append(error, "%s", remedy(number));
    if (error) {
        error->status = status;
        text_print(error->operation, sizeof error->operation, "%s", verb);
        text_print(error->key, sizeof error->key, "%s", key);
    }
    return status;
}

int dir_open_folder(struct dir_store *dir, const char *key, enum disk_walk walk, int *folder)
{
    *folder = descriptor_open(AT_FDCWD, dir->root, FOLDER_FLAGS, 0);
    if (*folder < 0 && errno == ENOENT && walk == WALK_CREATE) {
        atomic_store(&dir->root_synced, false);
        int number = disk_make_folders(dir->root, &(size_t){0});
        if (number)
            return number;
        *folder = descriptor_open(AT_FDCWD, dir->root, FOLDER_FLAGS, 0);
    }
    if (*folder < 0)
        return errno;
    int number = disk_descend(folder, key, walk);
    return number == ENOTDIR && walk != WALK_CREATE ? ENOENT : number;
}

/* Some file systems cannot sync a folder, and need not. A folder that has gone holds nothing of ours. */
static int sync_folder(int folder)
{
    return !fsync(folder) || errno == EINVAL || errno == ENOTSUP || dir_absent(errno) ? 0 : errno;
}

static int sync_path(int from, const char *path)
{
    SCOPED(disk_close) int folder = openat(from, path, FOLDER_FLAGS);
    if (folder < 0)
        return dir_absent(errno) ? 0 : errno;
    return sync_folder(folder);
}

static int sync_above_root(struct dir_store *dir)
{
    char path[PATH_MAX];
    memcpy(path, dir->root, sizeof path);
    for (char *slash; (slash = strrchr(path, '/'));) {
        *slash = '\0';
        int number = sync_path(AT_FDCWD, *path ? path : "/");
        /* We cannot have added anything to a folder that we may not read or write. */
        if (number && number != EACCES && number != EPERM && number != EROFS)
            return number;
    }
    atomic_store(&dir->root_synced, true);
    return 0;
}

/* Folders that were already there are synced too, since whoever made one may not have synced it yet. */
int dir_sync_folders(struct dir_store *dir, const char *key, int folder)
{
    SCOPED(buffer_free) struct buffer up = {0};
    int number = sync_folder(folder);
    for (; !number && (key = strchr(key, '/')); key++) {
        buffer_print(&up, "../");
        number = up.failed ? ENOMEM : sync_path(folder, up.data);
    }
    return number || atomic_load(&dir->root_synced) ? number : sync_above_root(dir);
}

/* This is safe beside writers: only an empty folder goes, and a writer that loses its folder retries. */
int dir_tidy_folders(struct dir_store *dir, const char *key)
{
    char path[PATH_MAX];
    text_print(path, sizeof path, "%s", key);
    for (char *slash; (slash = strrchr(path, '/'));) {
        *slash = '\0';
        int parent, number = dir_open_folder(dir, path, WALK_NO_LINKS, &parent);
        if (dir_absent(number))
            continue;
        if (number)
            return number;
        bool stays = unlinkat(parent, basename(path), AT_REMOVEDIR) && !dir_absent(errno);
        if (stays)
            number = sync_path(parent, basename(path));
        close(parent);
        if (stays)
            return number == ENOTDIR ? 0 : number;
    }
    return sync_path(AT_FDCWD, dir->root);
}
