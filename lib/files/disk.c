#include "files/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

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

int disk_reserve(int fd, uint64_t size)
{
    /* A RAM disk would clear every page now, on this one thread. */
    if (file_system_of(fd) == TMPFS_MAGIC || fallocate(fd, 0, 0, (off_t)size) == 0)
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
