#include "base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/buffer.h"

int disk_read(int fd, uint64_t offset, void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)data + done, size - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || errno != EINTR)
            return got == 0 ? ENODATA : errno;
    }
    return 0;
}

int disk_write(int fd, uint64_t offset, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (put > 0)
            done += (size_t)put;
        else if (put == 0 || errno != EINTR)
            return put == 0 ? ENOSPC : errno;
    }
    return 0;
}

static uint32_t file_system_of(int fd)
{
    struct statfs disk;
    return fstatfs(fd, &disk) == 0 ? (uint32_t)disk.f_type : 0;
}

bool disk_is_memory(int fd)
{
    return file_system_of(fd) == TMPFS_MAGIC;
}

int disk_reserve(int fd, uint64_t size)
{
    /* A RAM disk would clear every page now, on this one thread. */
    if (disk_is_memory(fd) || fallocate(fd, 0, 0, (off_t)size) == 0)
        return 0;
    return errno == ENOSPC || errno == EDQUOT ? errno : 0;
}

bool disk_writes_in_turn(int fd)
{
    uint32_t type = file_system_of(fd);
    return type == TMPFS_MAGIC || type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC;
}

void disk_close(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

int disk_make_folders(const char *path, size_t *made)
{
    for (size_t end = 1; path[end - 1]; end++) {
        char above[PATH_MAX];
        if (path[end] && path[end] != '/')
            continue;
        if (!text_print(above, sizeof above, "%.*s", (int)end, path))
            return ENAMETOOLONG;
        if (access(above, F_OK) == 0)
            continue;
        if (mkdir(above, 0777) == 0)
            *made = *made ? *made : end;
        else if (errno != EEXIST)
            return errno;
    }
    return 0;
}

int disk_descend(int *folder, const char *path, enum disk_walk walk)
{
    int flags = FOLDER_FLAGS | (walk == WALK_FOLLOW ? 0 : O_NOFOLLOW), number = 0;
    for (const char *slash; !number && (slash = strchr(path, '/')); path = slash + 1) {
        char name[NAME_MAX + 2];
        text_print(name, sizeof name, "%.*s", (int)(slash - path), path);
        int below = openat(*folder, name, flags);
        if (below < 0 && errno == ENOENT && walk == WALK_CREATE &&
            (!mkdirat(*folder, name, 0777) || errno == EEXIST))
            below = openat(*folder, name, flags);
        number = below < 0 ? errno : 0;
        struct stat link;
        if (number == ENOTDIR && walk != WALK_FOLLOW && !fstatat(*folder, name, &link, AT_SYMLINK_NOFOLLOW) &&
            S_ISLNK(link.st_mode))
            number = ELOOP;
        close(*folder);
        *folder = below;
    }
    return number;
}
