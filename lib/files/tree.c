#include "files/tree.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/descriptor.h"
#include "files/disk.h"

struct walked_folder {
    struct source_file source;
    size_t parent; /* the first folder is its own */
};

struct walk {
    struct tree *tree;
    ARRAY(struct walked_folder) folders;
    struct stat outside;
    size_t top_length, open_files;
    s3ckpt_error *error;
};

static bool same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static s3ckpt_status look_at(const char *path, struct stat *seen, s3ckpt_error *error)
{
    if (stat(path, seen) != 0) {
        int number = errno;
        if (number == ENOENT && lstat(path, seen) == 0)
            return fail(error, S3CKPT_IO_ERROR,
                        "%s is a symbolic link to nothing; restore its target or remove the link", path);
        error_set_system(error, number, "cannot read %s", path);
        error_append(error, ". Check the path and its permissions.");
        return S3CKPT_IO_ERROR;
    }
    if (!S_ISREG(seen->st_mode) && !S_ISDIR(seen->st_mode))
        return fail(error, S3CKPT_IO_ERROR,
                    "%s is a pipe, socket or device; only files and folders can be saved", path);
    return S3CKPT_OK;
}

static s3ckpt_status check_folder(const struct walk *walk, const struct source_file *folder, size_t parent)
{
    if (same_file(&folder->seen, &walk->outside))
        return fail(walk->error, S3CKPT_INVALID,
                    "the root lies in %s, which is being saved; choose a root elsewhere", folder->path);
    for (size_t at = parent; at < walk->folders.count; at = walk->folders.items[at].parent) {
        if (same_file(&folder->seen, &walk->folders.items[at].source.seen))
            return fail(walk->error, S3CKPT_IO_ERROR,
                        "%s links to a folder that contains it; remove the link", folder->path);
        if (at == 0)
            break;
    }
    return S3CKPT_OK;
}

/* Opening each file now refuses an unreadable one before anything is stored. */
static s3ckpt_status open_file(struct walk *walk, struct source_file *file)
{
    file->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->fd < 0)
        return source_failed(file, errno, walk->error);
    if ((uint64_t)file->seen.st_size >= DISK_LARGE_FILE && walk->open_files < DISK_MAX_OPEN &&
        descriptor_headroom(file->fd) >= DISK_HEADROOM)
        walk->open_files++;
    else
        disk_close(&file->fd);
    return S3CKPT_OK;
}

static s3ckpt_status add(struct walk *walk, const char *start, const char *name, size_t parent)
{
    char *path;
    const char *slash = !*start || start[strlen(start) - 1] == '/' ? "" : "/";
    if (!array_reserve(&walk->folders, 1) || !array_reserve(&walk->tree->sources, 1) ||
        asprintf(&path, "%s%s%s", start, slash, name) < 0)
        return fail_memory(walk->error);
    struct source_file source = {.path = path, .relative = path + walk->top_length, .fd = -1};
    s3ckpt_status status = look_at(path, &source.seen, walk->error);
    bool folder = status == S3CKPT_OK && S_ISDIR(source.seen.st_mode);
    if (status == S3CKPT_OK)
        status = folder ? check_folder(walk, &source, parent) : open_file(walk, &source);
    if (status != S3CKPT_OK)
        free(path);
    else if (folder)
        walk->folders.items[walk->folders.count++] = (struct walked_folder){source, parent};
    else
        walk->tree->sources.items[walk->tree->sources.count++] = source;
    return status;
}

static s3ckpt_status read_folder(struct walk *walk, size_t index)
{
    struct source_file folder = walk->folders.items[index].source;
    DIR *listing = opendir(folder.path);
    if (!listing)
        return source_failed(&folder, errno, walk->error);
    if (index == 0)
        walk->top_length = strlen(folder.path) + (folder.path[strlen(folder.path) - 1] != '/');

    s3ckpt_status status = S3CKPT_OK;
    bool empty = true;
    while (status == S3CKPT_OK) {
        errno = 0;
        const struct dirent *item = readdir(listing);
        if (!item) {
            status = errno ? source_failed(&folder, errno, walk->error) : S3CKPT_OK;
            break;
        }
        if (strcmp(item->d_name, ".") == 0 || strcmp(item->d_name, "..") == 0)
            continue;
        empty = false;
        status = add(walk, folder.path, item->d_name, index);
    }
    closedir(listing);
    if (status != S3CKPT_OK || !(empty || source_is_closed(&folder)) || index == 0)
        return status;
    if (!array_push(&walk->tree->sources, folder))
        return fail_memory(walk->error);
    walk->folders.items[index].source.path = NULL;
    return S3CKPT_OK;
}

static int compare_sources(const void *a, const void *b)
{
    return strcmp(((const struct source_file *)a)->relative, ((const struct source_file *)b)->relative);
}

/* The folder of this absolute path, or the one that it will be made under. Zeros for any other URL. */
static struct stat nearest_folder(const char *url)
{
    char path[PATH_MAX];
    struct stat seen;
    text_print(path, sizeof path, "%s", url);
    for (; path[0] == '/'; *strrchr(path, '/') = '\0')
        if (stat(path, &seen) == 0)
            return seen;
    return (struct stat){0};
}

s3ckpt_status tree_walk(struct tree *tree, const char *path, const char *outside, const struct call *call)
{
    struct walk walk = {.tree = tree, .error = call->error};
    const char *slash = strrchr(path, '/');
    walk.top_length = slash ? (size_t)(slash + 1 - path) : 0;
    walk.outside = nearest_folder(outside);

    s3ckpt_status status = add(&walk, "", path, 0);
    tree->single = walk.folders.count == 0;
    for (size_t i = 0; status == S3CKPT_OK && i < walk.folders.count; i++) {
        status = cancel_check(call->cancel, call->error);
        if (status == S3CKPT_OK)
            status = read_folder(&walk, i);
    }
    for (size_t i = 0; i < walk.folders.count; i++)
        free(walk.folders.items[i].source.path);
    free(walk.folders.items);
    sort_items(tree->sources.items, tree->sources.count, sizeof(struct source_file), compare_sources);
    return status;
}

struct source_file *tree_find(const struct tree *tree, const char *relative)
{
    struct source_file key = {.relative = relative};
    return bsearch(&key, tree->sources.items, tree->sources.count, sizeof key, compare_sources);
}

void tree_free(struct tree *tree)
{
    for (size_t i = 0; i < tree->sources.count; i++) {
        disk_close(&tree->sources.items[i].fd);
        free(tree->sources.items[i].path);
    }
    free(tree->sources.items);
}

bool source_is_closed(const struct source_file *source)
{
    return !(source->seen.st_mode & S_IRGRP) || !(source->seen.st_mode & S_IROTH);
}

int source_read(const struct source_file *source, uint64_t offset, void *data, size_t size)
{
    int fd = source->fd >= 0 ? source->fd : descriptor_open(AT_FDCWD, source->path, O_RDONLY | O_NONBLOCK, 0);
    if (fd < 0)
        return errno;
    int number = disk_read(fd, offset, data, size);
    struct stat now;
    if (fstat(fd, &now) != 0)
        number = errno;
    else if (now.st_size != source->seen.st_size || now.st_mtim.tv_sec != source->seen.st_mtim.tv_sec ||
             now.st_mtim.tv_nsec != source->seen.st_mtim.tv_nsec)
        number = ESTALE;
    if (fd != source->fd)
        close(fd);
    return number;
}

s3ckpt_status source_failed(const struct source_file *source, int number, s3ckpt_error *error)
{
    if (number == ESTALE || number == ENOENT)
        return fail(error, S3CKPT_IO_ERROR,
                    "%s changed while it was being read; save it once nothing writes to it", source->path);
    return fail_system(error, number, "cannot read %s", source->path);
}
