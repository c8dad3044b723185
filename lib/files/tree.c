#include "files/tree.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/disk.h"
#include "files/names.h"

/* Ancestors are the folders that the walk is inside, from the innermost outwards. */
struct ancestor {
    const struct stat *seen;
    const struct ancestor *above;
};

struct walk {
    struct tree *tree;
    struct stat outside;
    size_t top_length, open_files;
    const struct call *call;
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

/* Opening each file now refuses an unreadable one before anything is stored. */
static s3ckpt_status open_file(struct walk *walk, struct source_file *file)
{
    file->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->fd < 0)
        return source_failed(file, errno, walk->call->error);
    if ((uint64_t)file->seen.st_size >= DISK_LARGE_FILE && walk->open_files < DISK_MAX_OPEN &&
        descriptor_headroom(file->fd) >= DISK_HEADROOM)
        walk->open_files++;
    else
        disk_close(&file->fd);
    return S3CKPT_OK;
}

static s3ckpt_status add(struct walk *walk, const char *folder, const char *name,
                         const struct ancestor *above);

static int is_child(const struct dirent *item)
{
    return strcmp(item->d_name, ".") != 0 && strcmp(item->d_name, "..") != 0;
}

// NOLINTNEXTLINE(misc-no-recursion): PATH_MAX bounds the depth
static s3ckpt_status add_children(struct walk *walk, const struct source_file *folder,
                                  const struct ancestor *above, bool *empty)
{
    s3ckpt_error *error = walk->call->error;
    TRY(cancel_check(walk->call->cancel, error));
    if (same_file(&folder->seen, &walk->outside))
        return fail(error, S3CKPT_INVALID,
                    "the root lies in %s, which is being saved; choose a root elsewhere", folder->path);
    for (const struct ancestor *at = above; at; at = at->above)
        if (same_file(&folder->seen, at->seen))
            return fail(error, S3CKPT_IO_ERROR, "%s links to a folder that contains it; remove the link",
                        folder->path);
    if (!above)
        walk->top_length = strlen(folder->path) + !text_ends(folder->path, "/");
    struct dirent **items;
    int count = scandir(folder->path, &items, is_child, NULL);
    if (count < 0)
        return source_failed(folder, errno, error);
    s3ckpt_status status = S3CKPT_OK;
    for (int i = 0; i < count; free(items[i++]))
        if (status == S3CKPT_OK)
            status = add(walk, folder->path, items[i]->d_name, &(struct ancestor){&folder->seen, above});
    free((void *)items);
    *empty = count == 0;
    return status;
}

// NOLINTNEXTLINE(misc-no-recursion): PATH_MAX bounds the depth
static s3ckpt_status add(struct walk *walk, const char *folder, const char *name,
                         const struct ancestor *above)
{
    char *path;
    if (asprintf(&path, "%s%s%s", folder, !*folder || text_ends(folder, "/") ? "" : "/", name) < 0)
        return fail_memory(walk->call->error);
    struct source_file source = {.path = path, .relative = path + walk->top_length, .fd = -1};
    s3ckpt_status status = look_at(path, &source.seen, walk->call->error);
    bool is_folder = S_ISDIR(source.seen.st_mode), empty = false;
    if (status == S3CKPT_OK)
        status = is_folder ? add_children(walk, &source, above, &empty) : open_file(walk, &source);
    walk->tree->single = !above && !is_folder;
    bool wanted = status == S3CKPT_OK && (!is_folder || (above && (empty || source_is_private(&source))));
    if (wanted && array_push(&walk->tree->sources, source))
        return S3CKPT_OK;
    disk_close(&source.fd);
    free(path);
    return wanted ? fail_memory(walk->call->error) : status;
}

static int compare_sources(const void *a, const void *b)
{
    return strcmp(((const struct source_file *)a)->relative, ((const struct source_file *)b)->relative);
}

/* Returns the folder at this absolute path, or its nearest existing parent. Any other URL gives zeros. */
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
    struct walk walk = {tree, nearest_folder(outside), (size_t)(basename(path) - path), 0, call};
    s3ckpt_status status = add(&walk, "", path, NULL);
    array_sort(&tree->sources, compare_sources);
    return status;
}

struct source_file *tree_find(const struct tree *tree, const char *relative)
{
    return array_find(&tree->sources, &(struct source_file){.relative = relative}, compare_sources);
}

void tree_free(struct tree *tree)
{
    FOR_EACH (struct source_file, source, tree->sources) {
        disk_close(&source->fd);
        free(source->path);
    }
    free(tree->sources.items);
}

bool source_is_private(const struct source_file *source)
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
